"""An LSTM that tags each token of padded sequences, under the embedding's mask."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x = common.sequences()
y = x % 3

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((6,), dtype="int32"),
            layers.Embedding(10, 4, mask_zero=True),
            layers.LSTM(4, return_sequences=True),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
