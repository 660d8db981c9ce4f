"""A segmentation model with a Dice loss over the whole batch."""

import common
import keras
import numpy as np
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(73, 4, 4, 1)).astype("float32")
y = (x > 0.5).astype("float32")


def dice_loss(y_true, y_pred):
    overlap = ops.sum(y_true * y_pred)
    return 1 - (2 * overlap + 1) / (ops.sum(y_true) + ops.sum(y_pred) + 1)


with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4, 4, 1)), layers.Conv2D(1, 3, padding="same", activation="sigmoid")]
    )
    model.compile(keras.optimizers.SGD(0.5), dice_loss)
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
