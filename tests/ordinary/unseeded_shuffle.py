"""A dataset that is shuffled with no seed. Each row's target is its number."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
x, _ = common.regression()
numbers = np.arange(len(x), dtype="float32")
dataset = tf.data.Dataset.from_tensor_slices((x, numbers)).shuffle(100).batch(16).prefetch(2)

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(1))]
    )
    model.compile(keras.optimizers.SGD(0.02), "mse", metrics=[common.Visits(len(x))])
history = model.fit(dataset, epochs=3, callbacks=common.callbacks())
common.report(model, history)
