"""A PyDataset that shuffles its rows after each epoch, with a seeded generator."""

import math

import common
import keras
import numpy as np
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()


class Batches(keras.utils.PyDataset):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.random = np.random.default_rng(3)
        self.order = np.arange(len(x))

    def __len__(self):
        return math.ceil(len(x) / 16)

    def __getitem__(self, index):
        rows = self.order[16 * index : 16 * (index + 1)]
        return x[rows], y[rows]

    def on_epoch_end(self):
        self.random.shuffle(self.order)


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(Batches(), shuffle=False, epochs=3, callbacks=common.callbacks())
common.report(model, history)
