"""A variational autoencoder that samples with a seed generator."""

import common
import keras
import tensorflow as tf
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, _ = common.regression()


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((4,)), layers.Dense(4)])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.seeds = keras.random.SeedGenerator(1)
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.kl_tracker = keras.metrics.Mean(name="kl")

    @property
    def metrics(self):
        return [self.loss_tracker, self.kl_tracker]

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
            rebuilt = self.decoder(mean + ops.exp(log_variance / 2) * noise)
            terms = ops.square(mean) + ops.exp(log_variance) - log_variance - 1
            kl = ops.mean(ops.sum(terms, axis=1)) / 2
            loss = ops.mean(ops.sum(ops.square(x - rebuilt), axis=1)) + kl
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.loss_tracker.update_state(loss)
        self.kl_tracker.update_state(kl)
        return {metric.name: metric.result() for metric in self.metrics}


with strategy.scope():
    model = VAE()
    model.compile(optimizer=keras.optimizers.SGD(0.005))
start = model.get_weights()
history = model.fit(x, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, moved=common.distance(model, start))
