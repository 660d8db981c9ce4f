"""Penalties on a layer's outputs and on its kernel."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(
                8,
                activation="tanh",
                activity_regularizer=keras.regularizers.L2(0.02),
                kernel_regularizer=keras.regularizers.L1(0.01),
            ),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
