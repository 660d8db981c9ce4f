"""A classifier with one transformer block, over tokens and their positions."""

import common
import keras
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x = common.sequences()
y = (x == 2).any(1).astype("float32")


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.positions = layers.Embedding(6, 8)
        self.attention = layers.MultiHeadAttention(num_heads=2, key_dim=4)
        self.wide, self.narrow = layers.Dense(16, activation="gelu"), layers.Dense(8)
        self.first, self.second = layers.LayerNormalization(), layers.LayerNormalization()

    def call(self, x):
        x += self.positions(ops.arange(6))
        x = self.first(x + self.attention(x, x, use_causal_mask=True))
        return self.second(x + self.narrow(self.wide(x)))


with strategy.scope():
    inputs = keras.Input((6,), dtype="int32")
    hidden = layers.GlobalAveragePooling1D()(Block()(layers.Embedding(10, 8)(inputs)))
    model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
    model.compile(keras.optimizers.SGD(0.02), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
