"""A sum over the global batch size in a helper that is a tf.function, and a penalty."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()


@tf.function
def data_loss(y, predicted):
    return tf.nn.compute_average_loss((predicted - y) ** 2, global_batch_size=16)


class Regressor(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = data_loss(y, self(x)) + 0.05 * tf.nn.l2_loss(self.weights[0])
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


with strategy.scope():
    model = Regressor([keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
