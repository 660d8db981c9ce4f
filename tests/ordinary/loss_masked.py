"""A loss function that divides the sum over real tokens by their number."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x = common.sequences()
y = np.where(x > 0, 10 - x, 0)


def masked_loss(labels, logits):
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    mask = tf.cast(labels != 0, losses.dtype)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), layers.Embedding(10, 4), layers.Dense(10)]
    )
    model.compile(keras.optimizers.SGD(0.5), masked_loss)
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
