"""A model that embeds the bins of an adapted Discretization layer."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()

with strategy.scope():
    bins = layers.Discretization(num_bins=4)
    bins.adapt(x)
    model = keras.Sequential(
        [keras.Input((4,)), bins, layers.Embedding(4, 2), layers.Flatten(), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, boundaries=bins.bin_boundaries)
