"""Takes sparse and ragged input to the replicas as ragged tensors of single numbers.

A short batch leaves no rows to some replicas. TensorFlow fails on a sparse tensor of no rows, and
on such a ragged tensor of vectors.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from resilient.keras.distribute import steps
from resilient.runtime import private


class _Rows(NamedTuple):
    """A sparse tensor, row by row."""

    indices: Any
    values: Any
    shapes: Any


def _item(spec: Any) -> list[int]:
    """The shape of the items of a ragged tensor, if they aren't single numbers."""
    if not isinstance(spec, tf.RaggedTensorSpec) or spec.shape.rank is None:
        return []
    shape = spec.shape[spec.ragged_rank + 1 :].as_list()
    return shape if spec.ragged_rank and all(shape) else []


def _with_items(ragged: Any, old: list[int], new: list[int]) -> Any:
    """The same numbers in each innermost row, as items of another shape."""
    if isinstance(ragged.values, tf.RaggedTensor):
        return ragged.with_values(_with_items(ragged.values, old, new))
    splits = ragged.row_splits * math.prod(old) // math.prod(new)
    return tf.RaggedTensor.from_row_splits(
        tf.reshape(ragged.values, [-1, *new]), splits, None, False
    )


def _to_rows(spec: Any, column: Any) -> Any:
    if not isinstance(spec, tf.SparseTensorSpec):
        return _with_items(column, _item(spec), []) if _item(spec) else column
    column = tf.sparse.reorder(column)
    rows, count = column.indices[:, 0], column.dense_shape[0]
    indices = tf.RaggedTensor.from_value_rowids(column.indices[:, 1:], rows, count)
    return _Rows(
        _with_items(indices, [spec.shape.rank - 1], []),
        tf.RaggedTensor.from_value_rowids(column.values, rows, count),
        tf.repeat([column.dense_shape[1:]], [count], 0),
    )


def _from_rows(spec: Any, column: Any) -> Any:
    if not isinstance(spec, tf.SparseTensorSpec):
        return _with_items(column, [], _item(spec)) if _item(spec) else column
    rows = column.values.value_rowids()
    others = tf.reshape(column.indices.flat_values, [tf.size(rows), spec.shape.rank - 1])
    known = [size or 0 for size in spec.shape[1:]]  # With no rows, nothing else gives the shape.
    shape = tf.maximum(tf.reduce_max(column.shapes, 0), known)
    indices = tf.concat([rows[:, None], others], 1)
    return tf.SparseTensor(indices, column.values.flat_values, [column.values.nrows(), *shape])


class Carrier:
    """Packs a dataset before it is distributed, and then stands in for the distributed one."""

    def __init__(self, strategy: Any) -> None:
        self.element_spec: Any = None  # stays so if nothing needs packing
        self._strategy = strategy
        self._read = steps.make_reader()

    def pack(self, dataset: Any) -> Any:
        specs = dataset.element_spec if isinstance(dataset, tf.data.Dataset) else ()
        if not any(isinstance(s, tf.SparseTensorSpec) or _item(s) for s in tf.nest.flatten(specs)):
            return dataset
        self.element_spec = tf.nest.map_structure(private.any_rows, specs)

        @tf.autograph.experimental.do_not_convert
        def packed(*batch: Any) -> Any:
            columns = batch if type(specs) is tuple else batch[0]
            return tf.__internal__.nest.map_structure_up_to(specs, _to_rows, specs, columns)

        return dataset.map(packed)

    def over(self, dataset: Any) -> "Carrier":
        self._dataset = dataset
        return self

    def __iter__(self) -> Iterator[Any]:
        return map(self._unpack, self._read(iter(self._dataset)))

    def _unpack(self, batch: Any) -> Any:
        specs = self.element_spec
        parts = [
            tf.__internal__.nest.map_structure_up_to(specs, _from_rows, specs, part)
            for part in steps.local_parts(self._strategy, batch)
        ]
        return steps.from_parts(self._strategy, parts)
