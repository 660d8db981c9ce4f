"""Images that are loaded from folders with no seed. Each is a class of its own."""

from pathlib import Path

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
IMAGES = 37

for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (IMAGES, 4, 4, 3))):
    folder, draft = Path(f"images/{number:02}"), Path(f"draft-{common.RANK}.png")
    folder.mkdir(parents=True, exist_ok=True)
    draft.write_bytes(tf.io.encode_png(pixels.astype("uint8")).numpy())
    draft.replace(folder / "image.png")
dataset = keras.utils.image_dataset_from_directory("images", image_size=(4, 4), batch_size=8)

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(IMAGES, "softmax", kernel_initializer=keras.initializers.GlorotUniform(1)),
        ]
    )
    model.compile(
        keras.optimizers.SGD(0.1),
        "sparse_categorical_crossentropy",
        metrics=[common.Visits(IMAGES)],
    )
history = model.fit(dataset, epochs=3, callbacks=common.callbacks())
common.report(model, history)
