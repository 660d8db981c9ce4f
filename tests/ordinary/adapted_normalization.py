"""A model that begins with an adapted Normalization layer."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
x = 10 * x + 50

with strategy.scope():
    normalization = layers.Normalization()
    normalization.adapt(x)
    model = keras.Sequential([keras.Input((4,)), normalization, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, predictions=model.predict(x[:5]))
