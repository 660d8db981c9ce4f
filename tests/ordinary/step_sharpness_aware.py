"""Sharpness-aware minimization: a second gradient, where the first one leads."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()


class Regressor(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(x) - y) ** 2)
        gradients = tape.gradient(loss, self.weights)
        moves = [0.1 * each / tf.linalg.global_norm(gradients) for each in gradients]
        for weight, move in zip(self.weights, moves, strict=True):
            weight.assign_add(move)
        with tf.GradientTape() as tape:
            worst = tf.reduce_mean((self(x) - y) ** 2)
        gradients = tape.gradient(worst, self.weights)
        for weight, move in zip(self.weights, moves, strict=True):
            weight.assign_sub(move)
        self.optimizer.apply(gradients, self.weights)
        return {"loss": loss}


with strategy.scope():
    model = Regressor([keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
