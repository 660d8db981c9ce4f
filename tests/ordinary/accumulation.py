"""AdamW that clips, and updates once in three batches."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()

with strategy.scope():
    optimizer = keras.optimizers.AdamW(
        0.01, weight_decay=0.1, global_clipnorm=0.5, gradient_accumulation_steps=3
    )
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(optimizer, "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=3, callbacks=common.callbacks())
common.report(model, history)
