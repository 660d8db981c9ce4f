"""A PyDataset, whose batches fit takes in a shuffled order by default."""

import math

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, **kwargs):
        super().__init__(**kwargs)
        self.x, self.y = x, y

    def __len__(self):
        return math.ceil(len(self.x) / 16)

    def __getitem__(self, index):
        rows = slice(16 * index, 16 * (index + 1))
        return self.x[rows], self.y[rows]


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
training, validation = Batches(*common.regression(65)), Batches(*common.regression(25, seed=1))
history = model.fit(training, validation_data=validation, epochs=2, callbacks=common.callbacks())
common.report(model, history)
