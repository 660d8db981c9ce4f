"""Empty batches."""

from typing import Any

import tensorflow as tf

from resilient.errors import ConfigError


def empty(structure: Any) -> Any:
    """A batch of no records that fits a dataset's `element_spec`."""
    return tf.nest.map_structure(_empty, structure)


def _empty(spec: Any) -> Any:
    known = isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec)
    if not known or not spec.shape.rank:
        raise ConfigError(
            f"This replica's input has ended before the others', and {spec} has no batch axis to "
            "leave empty. Batch the dataset and give its tensors shapes (tf.ensure_shape), or end "
            "it with .repeat()."
        )
    shape = [0, *(size or 0 for size in spec.shape[1:])]
    if isinstance(spec, tf.SparseTensorSpec):
        indices = tf.zeros([0, len(shape)], tf.int64)
        return tf.SparseTensor(indices, tf.zeros([0], spec.dtype), shape)
    if isinstance(spec, tf.RaggedTensorSpec):
        values = tf.zeros([0, *shape[spec.ragged_rank + 1 :]], spec.dtype)
        splits = [tf.zeros([1], spec.row_splits_dtype)] * spec.ragged_rank
        return tf.RaggedTensor.from_nested_row_splits(values, splits)
    return tf.zeros(shape, spec.dtype)


def to_arrays(batch: Any) -> list[Any]:
    """The tensors that a batch is made of, as a checkpoint can hold them."""
    return [
        tensor.numpy()
        for tensor in tf.nest.flatten(batch, expand_composites=True)
        if tensor is not None
    ]


def from_arrays(arrays: list[Any], spec: Any) -> Any:
    values = iter(arrays)
    parts = tf.nest.flatten(spec, expand_composites=True)
    tensors = [
        tf.convert_to_tensor(next(values), part.dtype) if isinstance(part, tf.TensorSpec) else None
        for part in parts
    ]
    return tf.nest.pack_sequence_as(spec, tensors, expand_composites=True)
