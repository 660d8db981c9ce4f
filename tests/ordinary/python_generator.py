"""An endless Python generator of batches, with steps_per_epoch."""

import common
import keras
import numpy as np
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()


def batches():
    random = np.random.default_rng(3)
    while True:
        rows = random.choice(len(x), 15, replace=False)
        yield x[rows], y[rows]


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(batches(), steps_per_epoch=5, epochs=2, callbacks=common.callbacks())
common.report(model, history)
