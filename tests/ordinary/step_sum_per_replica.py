"""The step works out the global batch size from the number of replicas."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
PER_REPLICA = 16 // strategy.num_replicas_in_sync


class Regressor(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self(x) - y) ** 2) / (PER_REPLICA * strategy.num_replicas_in_sync)
            loss += 0.01 * tf.nn.l2_loss(self.weights[0]) / strategy.num_replicas_in_sync
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


with strategy.scope():
    model = Regressor([keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05))
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
