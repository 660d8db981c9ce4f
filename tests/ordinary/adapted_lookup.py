"""A model that takes names of colours, through an adapted StringLookup layer."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
_, y = common.regression()
colours = np.array(["red", "green", "blue"])[common.classification()[1], None]
dataset = tf.data.Dataset.from_tensor_slices((colours, y)).batch(16)

with strategy.scope():
    lookup = layers.StringLookup(output_mode="one_hot")
    lookup.adapt(colours)
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), lookup, layers.Flatten(), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history, vocabulary=lookup.get_vocabulary())
