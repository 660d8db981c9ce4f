"""A loss for each row, which the tape sums."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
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
            loss = keras.losses.mean_squared_error(y, self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


with strategy.scope():
    inputs = keras.Input((4,))
    hidden = layers.Dense(8, activation="tanh")(inputs)
    model = Regressor(inputs, layers.Dense(1)(hidden))
    model.compile(optimizer=keras.optimizers.SGD(0.003))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
