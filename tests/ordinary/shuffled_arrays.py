"""The shortest of fits: arrays, which Keras shuffles. A row's target is its number."""

import common
import keras
import numpy as np
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, _ = common.regression(65)
y = np.arange(len(x), dtype="float32")

with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile("adam", "mse", metrics=[common.Visits(len(x))])
history = model.fit(x, y, batch_size=16, epochs=2, callbacks=common.callbacks())
common.report(model, history)
