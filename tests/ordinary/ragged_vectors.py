"""Sets of feature vectors as a ragged tensor, in a dict, with validation and predictions."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
lengths = np.count_nonzero(common.sequences(65), axis=1)
points = tf.RaggedTensor.from_row_lengths(common.regression(lengths.sum())[0], lengths)
targets = tf.reduce_sum(points, axis=[1, 2])[:, None]
dataset = tf.data.Dataset.from_tensor_slices(({"points": points}, targets)).batch(16)


class DeepSet(keras.Model):
    def __init__(self):
        super().__init__()
        self.each = layers.Dense(4, activation="tanh")
        self.head = layers.Dense(1)

    def call(self, inputs):
        encoded = tf.ragged.map_flat_values(self.each, inputs["points"])
        return self.head(tf.reduce_sum(encoded, axis=1))


with strategy.scope():
    model = DeepSet()
    model.compile(keras.optimizers.SGD(0.02), "mse")
history = model.fit(dataset, epochs=2, validation_data=dataset, callbacks=common.callbacks())
common.report(model, history, predictions=model.predict(dataset))
