"""For a drill: trainable variables that a script has left out of its state."""

import gc

import numpy as np

from resilient.runtime.private import PlainVariable
from resilient.store.arrays import Array, Snapshot


def strays(snapshot: Snapshot) -> dict[str, list[np.ndarray]]:
    """The process's trainable variables whose values are nowhere in `snapshot`, by their names."""
    saved = {array.fingerprint for array in snapshot.arrays.values()}
    found: dict[str, list[np.ndarray]] = {}
    gc.collect()
    # Not `get_objects`: holding a tuple that another thread is still filling makes that one fail.
    for each in gc.get_referrers(PlainVariable):
        if type(each) is PlainVariable and each.trainable and each.dtype.is_numeric:
            value = np.array(each.numpy())
            if Array.of(value).fingerprint not in saved:
                found.setdefault(each.name.removesuffix(":0"), []).append(value)
    # Names needn't be unique, and the collector's order changes.
    return {
        name: sorted(values, key=lambda value: (value.shape, float(np.abs(value).sum())))
        for name, values in found.items()
    }
