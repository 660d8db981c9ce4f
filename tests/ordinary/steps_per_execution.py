"""Three steps to a call, in epochs of eleven batches."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.classification(85)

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
        steps_per_execution=3,
    )
history = model.fit(x, y, batch_size=8, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
