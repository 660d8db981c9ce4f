"""What the ordinary scripts share: a strategy, the callbacks, some data and a way to report.

With the argument "plain" a script has the default strategy and no callback, and imports nothing of
resilient. That run is the reference.
"""

import json
import logging
import sys

import keras
import numpy as np
import tensorflow as tf

PLAIN = sys.argv[1:] == ["plain"]

if PLAIN:
    RANK = 0
else:
    import resilient

    RANK = resilient.Cluster.from_env().rank


class _Warnings(logging.Handler):
    def emit(self, record):
        with open(f"warnings-{RANK}.jsonl", "a") as file:
            print(json.dumps(record.getMessage()), file=file)


def strategy():
    if PLAIN:
        return tf.distribute.get_strategy()
    logging.getLogger("resilient").addHandler(_Warnings(logging.WARNING))
    return resilient.init()


def callbacks(name="fit"):
    return [] if PLAIN else [resilient.keras.PreemptionCheckpoint(f"runs/{name}")]


def regression(rows=73, seed=0):
    """Rows of 4 features, and a column of targets. 73 rows are 5 batches of 16, the last of 9."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    y = x @ [[0.5], [-1.0], [0.25], [0.75]] + random.normal(0.5, 0.1, (rows, 1))
    return x.astype("float32"), y.astype("float32")


def classification(rows=73, seed=0):
    """Rows of 4 features, and labels from 0 to 2."""
    x, _ = regression(rows, seed)
    return x, x[:, :3].argmax(1).astype("int32")


def sequences(rows=73):
    """Rows of 1 to 6 tokens from 1 to 9, padded with zeros."""
    random = np.random.default_rng(0)
    kept = np.arange(6) < random.integers(1, 7, (rows, 1))
    return (random.integers(1, 10, (rows, 6)) * kept).astype("int32")


class Visits(keras.metrics.Metric):
    """How often the least and the most seen rows came up, where a row's label is its number."""

    def __init__(self, rows):
        super().__init__(name="visits")
        self.rows = rows
        self.counts = self.add_variable((rows,), "zeros", name="counts")

    def update_state(self, y_true, y_pred, sample_weight=None):
        numbers = tf.cast(tf.reshape(y_true, [-1]), tf.int32)
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(numbers, self.rows), 0))

    def result(self):
        return {"fewest": tf.reduce_min(self.counts), "most": tf.reduce_max(self.counts)}


def distance(model, start):
    """How far the weights have moved. Under plain SGD this shows the scale of the gradients."""
    pairs = zip(model.get_weights(), start, strict=True)
    return np.sqrt(sum(np.square(now - then).sum() for now, then in pairs))


def report(model, history, **more):
    """Writes this worker's results, as arrays by name."""
    results = {f"weights/{n}-{w.name}": w.numpy() for n, w in enumerate(model.weights)}
    results |= {f"history/{name}": values for name, values in history.history.items()}
    np.savez(f"results-{RANK}.npz", **results, **more)
