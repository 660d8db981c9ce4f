"""Every worker saves the model to the same paths, in three formats, and loads it again."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())

model.save("model.keras")
model.save_weights("model.weights.h5")
model.export("exported")

loaded = keras.saving.load_model("model.keras")
clone = keras.models.clone_model(model)
clone.load_weights("model.weights.h5")
exported = tf.saved_model.load("exported")
common.report(
    model,
    history,
    loaded=loaded(x[:5]),
    updates=loaded.optimizer.iterations.numpy(),
    clone=clone(x[:5]),
    exported=exported.serve(x[:5]),
)
