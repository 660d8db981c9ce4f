"""SGD that updates once in three batches, one of which has a single row."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.1, gradient_accumulation_steps=3), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=3, callbacks=common.callbacks())
common.report(model, history)
