"""A rate that is halved on a plateau, and an early stop that restores the best weights."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
validation = x[:25], -y[:25]  # It gets worse as the model learns.

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
callbacks = [
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1),
    keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    *common.callbacks(),
]
history = model.fit(
    x, y, batch_size=16, shuffle=False, validation_data=validation, epochs=8, callbacks=callbacks
)
common.report(model, history)
