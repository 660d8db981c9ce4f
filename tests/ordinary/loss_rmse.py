"""A loss function that takes the root of the whole batch's mean."""

import common
import keras
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()


def rmse(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.1), rmse)
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
