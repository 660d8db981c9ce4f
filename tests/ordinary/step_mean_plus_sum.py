"""A loss with one term that is a mean over the rows and one that is a sum."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
GLOBAL_BATCH = 16
x, y = common.regression()


class Regressor(keras.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            errors = keras.losses.mean_squared_error(y, predicted)
            loss = tf.reduce_mean(errors) + tf.reduce_sum(tf.square(predicted)) / GLOBAL_BATCH
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.tracker.update_state(errors)
        return {"loss": self.tracker.result()}


with strategy.scope():
    inputs = keras.Input((4,))
    hidden = layers.Dense(8, activation="tanh")(inputs)
    model = Regressor(inputs, layers.Dense(1)(hidden))
    model.compile(optimizer=keras.optimizers.SGD(0.05))
history = model.fit(
    x, y, batch_size=GLOBAL_BATCH, shuffle=False, epochs=2, callbacks=common.callbacks()
)
common.report(model, history)
