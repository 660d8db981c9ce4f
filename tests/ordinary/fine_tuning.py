"""Two fits on one shuffled dataset: a new head, and then the whole model."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.classification()
dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(100, seed=1).batch(16)
LOSS = "sparse_categorical_crossentropy"

with strategy.scope():
    base = keras.Sequential([keras.Input((4,)), layers.Dense(8, activation="tanh")])
    base.trainable = False
    model = keras.Sequential([keras.Input((4,)), base, layers.Dense(3, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.02), LOSS, metrics=["accuracy"])
first = model.fit(dataset, epochs=2, callbacks=common.callbacks("head"))

base.trainable = True
accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")
model.compile(keras.optimizers.RMSprop(0.005), LOSS, metrics=[accuracy])
history = model.fit(dataset, initial_epoch=2, epochs=4, callbacks=common.callbacks("whole"))
common.report(model, history, first_loss=first.history["loss"])
