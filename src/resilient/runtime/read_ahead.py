"""The part of a saved state that timing decides, and that two equal runs need not share."""

from typing import Any

from resilient.store.arrays import OBJECT, Array

LEFT_OUT = "(a tf.data iterator)"
_ITERATOR_TYPE = b"tensorflow::Iterator"


def without_read_ahead(array: Array) -> Array:
    """Leaves out `tf.data` iterators, which hold as many elements as they had time to prefetch.

    TensorFlow adds a prefetch to nearly every pipeline. A stream keeps its position and the
    fingerprint of its last batch. A plain iterator shows only by its effect on other values.
    """
    if array.dtype != OBJECT or _ITERATOR_TYPE not in array.data.tobytes():
        return array
    return Array.of_object(_settled(array.value()), array.role)


def _settled(value: Any) -> Any:
    match value:
        # The second is a stream's pipeline, whose count of passes runs ahead as well.
        case {"_STATE": ("variant", bytes())} | {"iterator": {"_STATE": _}, "passes": _}:
            return LEFT_OUT
        case dict():
            return {key: _settled(item) for key, item in value.items()}
    return value
