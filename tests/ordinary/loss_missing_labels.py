"""A loss that leaves out missing labels, though the first batch has none, and a metric of sums."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
y[16:22] = y[35:40] = np.nan


def known_only(y_true, y_pred):
    known = tf.math.is_finite(y_true)
    errors = y_true[known] - y_pred[known]
    return tf.reduce_mean(errors**2) + keras.losses.Huber()(errors[:, None], 0 * errors[:, None])


def overlap(y_true, y_pred):
    return tf.reduce_sum(tf.nn.relu(y_pred)) / tf.reduce_sum(tf.abs(y_pred))


with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), known_only, metrics=[overlap])
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
