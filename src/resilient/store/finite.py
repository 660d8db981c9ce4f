"""Whether a checkpoint's weights are finite, and the way back to one whose weights are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from resilient.store import choosing, keeping, run
from resilient.store.arrays import OBJECT, Array, Snapshot
from resilient.store.keeping import Label
from resilient.store.objects import Objects

_CHUNK = 1 << 18  # elements: few enough that the result of `isfinite` stays in the cache


def not_finite(arrays: Mapping[str, Array], names: Iterable[str]) -> list[str]:
    """Those of `names` that hold a NaN or an infinity."""
    return sorted(name for name in names if not _is_finite(arrays[name]))


def _is_finite(array: Array) -> bool:
    if array.dtype == OBJECT:
        return True
    values = array.data.view(array.dtype)
    starts = range(0, values.size, _CHUNK)
    with np.errstate(invalid="ignore"):
        return all(np.isfinite(values[start : start + _CHUNK]).all() for start in starts)


def noted(
    snapshot: Snapshot, tell: Callable[[int, list[str]], None] | None = None
) -> dict[str, Any]:
    """The snapshot's notes, with a label that says whether its trainable variables are finite."""
    label = Label.read(snapshot.notes)
    names = not_finite(snapshot.arrays, snapshot.trainable)
    if label.finite is False:  # Keras has stopped because of the loss.
        names = names or ["the loss"]
    label.finite = not names
    if names and tell:
        tell(snapshot.step, names)
    return snapshot.notes | label.as_note()


def way_back(objects: Objects) -> str:
    labels = choosing.labelled(run.checkpoints(objects)).values()
    steps = (each.step for each in labels if each.label.finite is not False)
    return keeping.way_back(objects, next(steps, None))
