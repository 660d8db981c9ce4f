"""A small Keras fit with many callbacks. Its argument is JSON, with the switches read below.

Hooks are noted in "hooks-RANK", and the History in "history-RANK", beside the run directory.
"""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import resilient


class Recorder:
    """Counts batches in its state, notes its hooks, and sends the SIGTERMs in `stops`."""

    def __init__(self, log, stops):
        super().__init__()
        self.log, self.stops, self.batches = log, stops, 0

    def get_state(self):
        return self.batches

    def set_state(self, batches):
        self.batches = batches

    def note(self, text):
        with open(self.log, "a") as file:
            print(text, file=file)

    def on_train_begin(self, logs=None):
        self.batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        self.note(f"batch {batch} of {self.batches}")
        if self.batches in self.stops:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_test_batch_begin(self, batch, logs=None):
        marker = self.log.with_name(f"{self.log.name}-stopped-{self.batches}")
        if f"validation after {self.batches}" in self.stops and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)

    def on_test_end(self, logs=None):
        self.note(f"validated after {self.batches}")

    def on_epoch_end(self, epoch, logs=None):
        self.note(f"epoch {epoch}")

    def on_train_end(self, logs=None):
        self.note("end")


def make_input(kind, x, y):
    """The arguments of `fit` for 4 batches an epoch."""
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(32, seed=1)
    if kind == "numpy":
        return {"x": x, "y": y, "batch_size": 8}
    if kind == "dataset":
        return {"x": dataset.batch(8)}
    if kind == "unknown length":
        return {"x": dataset.filter(lambda *_: True).batch(8)}
    if kind == "endless":
        return {"x": dataset.repeat().batch(6), "steps_per_epoch": 4}
    if kind == "indexed":
        return {"x": resilient.data.indexed((x, y), 8), "steps_per_epoch": 4}

    def pipeline(context):
        shard = dataset.shard(context.num_input_pipelines, context.input_pipeline_id)
        return shard.batch(context.get_per_replica_batch_size(8))

    return {"x": resilient.data.streamed(pipeline)}


def fit(folder=".", *, data="dataset", stops=(), legacy=False, strategy=None, **more):
    if legacy:
        import tf_keras as keras

        keras.backend.experimental.enable_tf_random_generator()
    else:
        import keras
    folder, rank = Path(folder), resilient.Cluster.from_env().rank
    folder.mkdir(exist_ok=True)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    y = x.sum(axis=1, keepdims=True)
    with (strategy or tf.distribute.get_strategy()).scope():
        layers = keras.layers
        model = keras.Sequential([layers.Dense(4), layers.Dropout(0.3), layers.Dense(1)])
        model.compile(
            keras.optimizers.Adam(0.05), "mse", metrics=["mae"], **more.pop("compile", {})
        )
    recorder = type("Recorder", (Recorder, keras.callbacks.Callback), {})
    patient = more.pop("patient", 0)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda _, rate: float(rate) * 0.9),
        keras.callbacks.CSVLogger(str(folder / "log.csv")),
        keras.callbacks.EarlyStopping("val_loss", patience=9 + patient, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau("val_loss", patience=2 + patient, min_delta=100),
        keras.callbacks.ModelCheckpoint(
            str(folder / "best.weights.h5"), save_best_only=True, save_weights_only=True
        ),
        recorder(folder / f"hooks-{rank}", stops),
    ]
    place, protected = more.pop("place", 2), more.pop("protected", True)
    if protected:
        options = more.pop("options", {})
        callbacks.insert(place, resilient.keras.PreemptionCheckpoint(folder / "run", **options))
    history = model.fit(
        **make_input(data, x, y),
        **{"epochs": 3, "verbose": 0, "shuffle": data == "numpy", **more},
        validation_data=(x[:24], -y[:24]),
        validation_batch_size=8,
        callbacks=callbacks,
    )
    weights = [weight.tolist() for weight in model.get_weights()]
    result = json.dumps([history.epoch, history.history, weights], default=float)
    (folder / f"history-{rank}").write_text(result)


if __name__ == "__main__":
    fit(strategy=resilient.init(), **json.loads(sys.argv[1]))
