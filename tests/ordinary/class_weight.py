"""A rare class with a larger weight, a validation split and counting metrics."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, target = common.regression(87)
y = (target > 1.2).astype("float32")

with strategy.scope():
    metrics = [keras.metrics.TruePositives(name="hits"), keras.metrics.AUC(name="auc")]
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, activation="sigmoid")])
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=metrics)
history = model.fit(
    x,
    y,
    batch_size=16,
    shuffle=False,
    class_weight={0: 0.6, 1: 2.5},
    validation_split=0.2,
    epochs=2,
    callbacks=common.callbacks(),
)
common.report(model, history)
