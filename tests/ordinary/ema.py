"""An optimizer that averages the weights, with the averages swapped in for validation."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.02, use_ema=True, ema_momentum=0.8), "mse")
validation = common.regression(25, seed=1)
callbacks = [keras.callbacks.SwapEMAWeights(), *common.callbacks()]
history = model.fit(
    x, y, batch_size=16, shuffle=False, validation_data=validation, epochs=2, callbacks=callbacks
)
common.report(model, history)
