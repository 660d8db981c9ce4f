"""Means that track the loss in several ways, where the last batch has one row."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)


class Regressor(keras.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "rows", "sized", "mse")]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            errors = keras.losses.mean_squared_error(y, predicted)
            loss = tf.reduce_mean(errors)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        by_batch, by_row, by_size, by_keras = self.trackers
        by_batch.update_state(loss)
        by_row.update_state(errors)
        by_size.update_state(loss, sample_weight=tf.shape(x)[0])
        by_keras.update_state(keras.losses.MeanSquaredError()(y, predicted))
        return {metric.name: metric.result() for metric in self.metrics}


with strategy.scope():
    inputs = keras.Input((4,))
    hidden = layers.Dense(8, activation="tanh")(inputs)
    model = Regressor(inputs, layers.Dense(1)(hidden))
    model.compile(optimizer=keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
