"""The step clips its own gradients, which acts only on a later batch."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
y[40] = 300


class Regressor(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.abs(self(x) - y) ** 1.5) / 10
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.weights), 0.5)
        self.optimizer.apply(gradients, self.weights)
        return {"loss": loss}


with strategy.scope():
    model = Regressor([keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
