"""The step keeps a running mean, and has a term on a mean whose weight starts at 0."""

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
        warmth = tf.minimum(tf.cast(self.optimizer.iterations, tf.float32) / 4, 1.0)
        with tf.GradientTape() as tape:
            predicted = self(x)
            loss = tf.reduce_mean((predicted - y + self.center) ** 2)
            loss += warmth * (tf.reduce_mean(predicted) - 2) ** 2
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.center.assign(0.5 * self.center + 0.5 * tf.reduce_mean(y))
        return {"loss": loss}


with strategy.scope():
    model = Regressor([keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
    model.center = keras.Variable(0.0, trainable=False)
    model.compile(keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, center=model.center.numpy())
