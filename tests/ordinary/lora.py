"""Low-rank updates to the kernels of a model that is already built."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()

with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    for layer in model.layers:
        layer.enable_lora(2)
    model.compile(keras.optimizers.AdamW(0.01), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, predictions=model.predict(x[:5]))
