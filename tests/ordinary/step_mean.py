"""A custom step that takes the compiled loss and updates the compiled metrics."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression(65)


class Regressor(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=predicted)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss)
            else:
                metric.update_state(y, predicted)
        return {metric.name: metric.result() for metric in self.metrics}


with strategy.scope():
    inputs = keras.Input((4,))
    hidden = layers.Dense(8, activation="tanh")(inputs)
    model = Regressor(inputs, layers.Dense(1)(hidden))
    model.compile(optimizer=keras.optimizers.SGD(0.05), loss="mse", metrics=["mae"])
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
