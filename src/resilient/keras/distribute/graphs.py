"""What a step's graph shows that a trial on a few rows can miss."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

_ONLY_SHAPE = frozenset(["Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"])
_SELECTS = frozenset(["Where", "Unique", "UniqueV2", "DynamicPartition"])


def _sources(tensors: Iterable[Any], follow: Callable[[Any], bool]) -> Iterator[Any]:
    """The tensors, and those from whose values they are computed."""
    seen, todo = set(), list(tensors)
    while todo:
        tensor = todo.pop()
        new = tf.is_symbolic_tensor(tensor) and id(tensor) not in seen
        if new and follow(tensor) and tensor.op.type not in _ONLY_SHAPE:
            seen.add(id(tensor))
            todo += tensor.op.inputs
            yield tensor


def feeding(values: Any) -> set[int]:
    """The ids of the tensors on which a structure's values depend."""
    return set(map(id, _sources(tf.nest.flatten(values, expand_composites=True), lambda _: True)))


def is_selection(values: Any) -> bool:
    """Whether its length may depend on the rows' contents, as after `tf.boolean_mask`."""
    sources = _sources([values], lambda tensor: not tensor.shape.is_fully_defined())
    return any(tensor.op.type in _SELECTS for tensor in sources)
