"""Keras's own steps, compiled by XLA."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.classification(65)
validation = common.classification(25, seed=1)

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(8, activation="tanh"),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.SGD(0.1),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile=True,
    )
history = model.fit(
    x,
    y,
    batch_size=16,
    shuffle=False,
    validation_data=validation,
    epochs=2,
    callbacks=common.callbacks(),
)
common.report(model, history, jit_compile=model.jit_compile)
