"""Token sequences of different lengths, as a ragged tensor."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
tokens = tf.RaggedTensor.from_tensor(common.sequences(65), padding=0)
labels = tf.cast(tf.reduce_max(tokens, axis=1) > 7, tf.float32)
dataset = tf.data.Dataset.from_tensor_slices((tokens, labels)).batch(16)


class BagOfTokens(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(10, 4), initializer="glorot_uniform", name="table")

    def call(self, tokens):
        return tf.reduce_mean(tf.gather(self.table.value, tokens), axis=1)

    def compute_output_shape(self, shape):
        return shape[0], 4


with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32", ragged=True),
            BagOfTokens(),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history)
