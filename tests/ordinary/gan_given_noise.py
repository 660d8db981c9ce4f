"""A GAN with two optimizers, whose noise comes with its input."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x = common.regression()[0] + 2
noise = np.random.default_rng(1).normal(size=(len(x), 2)).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((x, noise)).batch(16)


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4)])
        self.critic = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        self.d_tracker = keras.metrics.Mean(name="d_loss")
        self.g_tracker = keras.metrics.Mean(name="g_loss")

    @property
    def metrics(self):
        return [self.d_tracker, self.g_tracker]

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer
        self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def train_step(self, data):
        real, noise = data
        with tf.GradientTape() as d_tape, tf.GradientTape() as g_tape:
            on_real, on_fake = self.critic(real), self.critic(self.generator(noise))
            d_loss = self.entropy(ops.ones_like(on_real), on_real)
            d_loss += self.entropy(ops.zeros_like(on_fake), on_fake)
            g_loss = self.entropy(ops.ones_like(on_fake), on_fake)
        d_weights, g_weights = self.critic.trainable_weights, self.generator.trainable_weights
        d_gradients = d_tape.gradient(d_loss, d_weights)
        g_gradients = g_tape.gradient(g_loss, g_weights)
        self.d_optimizer.apply(d_gradients, d_weights)
        self.g_optimizer.apply(g_gradients, g_weights)
        self.d_tracker.update_state(d_loss)
        self.g_tracker.update_state(g_loss)
        return {metric.name: metric.result() for metric in self.metrics}


with strategy.scope():
    model = GAN()
    model.compile(keras.optimizers.Adam(0.01, beta_1=0.5), keras.optimizers.SGD(0.05, momentum=0.9))
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history)
