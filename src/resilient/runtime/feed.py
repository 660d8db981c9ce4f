"""What the iterators of `resilient.data` have in common."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from resilient import hooks
from resilient.errors import ConfigError
from resilient.store.arrays import pack


class Input(tf.distribute.DistributedDataset):
    """An iterator of batches that are distributed already, and that `model.fit` takes as such."""

    _has_own_shards = True  # whether its global batches depend on the number of workers
    _batch_size = 0  # of a global batch, if it is known

    def __init__(self) -> None:
        self._drawn = 0
        self._traced_batch: Any = ()  # the last one, in a drill
        inputs.add(self)

    def __iter__(self) -> "Input":
        return self

    def __next__(self) -> Any:
        if tf.inside_function():
            raise ConfigError(
                "next(data) inside a tf.function would repeat one batch for ever. Call it outside, "
                "and pass the batch in."
            )
        self._drawn += 1
        with unwatched():
            batch = self._draw()
        self._traced_batch = batch if hooks.observer.traces else ()
        return batch

    def _draw(self) -> Any:
        raise NotImplementedError

    def _sample(self) -> str:
        """A checksum of some records, if all workers must have the same."""
        return ""

    def _batches_per_epoch(self) -> int | None:
        """For an iterator that doesn't end its epochs by itself."""
        return None

    def _batches_left(self) -> int | None:
        """In this epoch, for such an iterator."""
        return None

    def _has(self, count: int) -> bool:
        """For any other: whether its epoch has this many more batches. It doesn't move on."""
        raise NotImplementedError

    def _bookmark(self) -> Callable[[], None]:
        """Gives a function that comes back to this place."""
        state, drawn = self.get_state(), self._drawn

        def rewind() -> None:
            if self._drawn != drawn:
                self.set_state(state)
                self._drawn = drawn

        return rewind

    def _spec(self) -> Any:
        rewind = self._bookmark()
        batch = next(self)
        rewind()
        return tf.nest.map_structure(tf.type_spec_from_value, batch)


inputs: "weakref.WeakSet[Input]" = weakref.WeakSet()  # all that are alive
_ours = threading.local()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Tells the block's ops from the script's, for `first_step.py`."""
    before, _ours.now = is_unwatched(), True
    try:
        yield
    finally:
        _ours.now = before


def is_unwatched() -> bool:
    return getattr(_ours, "now", False)


def fingerprint(batches: list[Any]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tf.nest.flatten(batches, expand_composites=True):
        if isinstance(tensor, tf.Tensor) and tensor.dtype not in (tf.variant, tf.resource):
            digest.update(f"{tensor.dtype.name}{tensor.shape.as_list()}".encode())
            if tensor.dtype == tf.string:
                digest.update(tf.io.serialize_tensor(tensor).numpy())
            else:
                digest.update(np.asarray(tensor).tobytes())
    return digest.hexdigest()


def row_prints(columns: Any) -> set[str]:
    """A checksum for each row of each column, which doesn't depend on how a batch is split."""
    return {
        xxhash.xxh3_64_hexdigest(pack(row))
        for column in tf.nest.flatten(columns, expand_composites=True)
        if isinstance(column, tf.__internal__.EagerTensor) and column.shape.rank
        if column.dtype not in (tf.variant, tf.resource)
        for row in column.numpy()
    }
