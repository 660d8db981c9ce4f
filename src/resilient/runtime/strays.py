"""For a drill: trainable variables that a script has left out of its state."""

import gc

import numpy as np
import tensorflow as tf

from resilient.store.arrays import Array, Snapshot


def strays(snapshot: Snapshot) -> dict[str, list[np.ndarray]]:
    """The process's trainable variables whose values are nowhere in `snapshot`, by their names."""
    saved = {array.fingerprint for array in snapshot.arrays.values()}
    found: dict[str, list[np.ndarray]] = {}
    gc.collect()
    for each in gc.get_objects():
        # Distributed variables and the results of assignments only wrap these.
        plain = issubclass(type(each), tf.Variable) and type(each).__name__ == "ResourceVariable"
        if plain and each.trainable and each.dtype.is_numeric:
            value = np.array(each.numpy())
            if Array.of(value).fingerprint not in saved:
                found.setdefault(each.name.removesuffix(":0"), []).append(value)
    # Names needn't be unique, and the collector's order changes.
    return {
        name: sorted(values, key=lambda value: (value.shape, float(np.abs(value).sum())))
        for name, values in found.items()
    }
