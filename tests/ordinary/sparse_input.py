"""A linear model on features that are mostly zero, as a sparse tensor."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)
features = tf.sparse.from_dense(np.where(np.abs(x) > 0.8, x, 0))
dataset = tf.data.Dataset.from_tensor_slices((features, y)).batch(16)

with strategy.scope():
    model = keras.Sequential([keras.Input((4,), sparse=True), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history)
