"""Mixed precision, with the loss scaling that compile adds."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")
x, y = common.classification()

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, activation="tanh"),
            layers.Dense(3),
            layers.Activation("softmax", dtype="float32"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
