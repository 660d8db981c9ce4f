"""A table of numbers and categories, encoded by an adapted FeatureSpace."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
_, kind = common.classification()
table = {"age": 40 + 10 * x[:, 0], "income": x[:, 1], "town": np.array(["Ayr", "Ely", "Rye"])[kind]}
dataset = tf.data.Dataset.from_tensor_slices((table, y)).batch(16)

with strategy.scope():
    space = FeatureSpace(
        {
            "age": FeatureSpace.float_normalized(),
            "income": FeatureSpace.float_discretized(num_bins=3),
            "town": FeatureSpace.string_categorical(),
        },
        crosses=[("income", "town")],
        crossing_dim=4,
    )
    space.adapt(dataset.map(lambda features, target: features))
    model = keras.Model(space.get_inputs(), layers.Dense(1)(space.get_encoded_features()))
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history)
