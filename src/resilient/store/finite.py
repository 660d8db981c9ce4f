"""Whether a checkpoint's weights are finite, and the way back to one whose weights are."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from resilient.store import choosing, keeping, run
from resilient.store.arrays import OBJECT, Array
from resilient.store.keeping import Label
from resilient.store.objects import Objects

_CHUNK = 1 << 18  # elements: few enough that the result of `isfinite` stays in the cache


def not_finite(arrays: Mapping[str, Array], names: Iterable[str]) -> list[str]:
    """Those of `names` that hold a NaN or an infinity."""
    with np.errstate(all="ignore"):
        return sorted(name for name in names if not _is_finite(arrays[name]))


def _is_finite(array: Array) -> bool:
    if array.dtype == OBJECT:
        return True
    values = array.data.view(array.dtype)
    # A sum of squares takes one quick pass. If it isn't finite, it may only have overflowed.
    if array.dtype == "float32" and math.isfinite(values.dot(values)):
        return True
    starts = range(0, values.size, _CHUNK)
    return all(np.isfinite(values[start : start + _CHUNK]).all() for start in starts)


def noted(notes: dict[str, Any], *, finite: bool) -> dict[str, Any]:
    """Adds the finding on the weights to the label, which may say already that the loss isn't."""
    label = Label.read(notes)
    label.finite = finite and label.finite is not False
    return notes | label.as_note()


def way_back(objects: Objects) -> str:
    labels = choosing.labelled(run.checkpoints(objects)).values()
    steps = (each.step for each in labels if each.label.finite is not False)
    return keeping.way_back(objects, next(steps, None))
