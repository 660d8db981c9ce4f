"""A stateful RNN over 16 series, whose state is reset at the start of each epoch."""

import common
import keras
import numpy as np
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
waves = np.sin(np.arange(16)[:, None] + 0.4 * np.arange(16)).astype("float32")
x = np.concatenate([waves[:, start : start + 3, None] for start in range(0, 15, 3)])
y = np.concatenate([waves[:, start + 3, None] for start in range(0, 15, 3)])


class ResetState(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        rnn.reset_state()


with strategy.scope():
    rnn = layers.SimpleRNN(4, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(16, 3, 1)), rnn, layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(
    x, y, batch_size=16, shuffle=False, epochs=2, callbacks=[ResetState(), *common.callbacks()]
)
common.report(model, history)
