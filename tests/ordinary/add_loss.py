"""A layer that adds a loss of its own, the mean of its squared inputs."""

import common
import keras
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)


class Penalty(layers.Layer):
    def call(self, inputs):
        self.add_loss(0.1 * ops.mean(ops.square(inputs)))
        return inputs


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), Penalty(), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
