"""Input from a source that can be read in any order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resilient.data._shuffle import shuffled
from resilient.engine.options import is_count
from resilient.errors import CheckpointError, ConfigError
from resilient.keras.distribute import internals
from resilient.runtime import pool, strategy
from resilient.runtime.feed import Input
from resilient.store.manifest import checksum

_PLANNED_RECORDS = 1 << 14  # Shuffling many batches at once spreads NumPy's overhead.
_SAMPLED_RECORDS = 64


def indexed(
    source: Any, global_batch_size: int, *, seed: int = 0, shuffle: bool = True
) -> "Indexed":
    """An endless iterator of batches for `strategy.run`, shuffled anew each epoch.

    The global batches depend only on the seed and on how many came before, so resuming costs
    nothing and any number of workers sees the same ones. Every batch is full: one that reaches
    the end of an epoch goes on into the next.

    Args:
        source: An array, or a tuple or dict of arrays of one length; or any object with `__len__`
            and `__getitem__`, whose records are stacked. The same on every worker.
        global_batch_size: The records in a batch, over all replicas.
        seed: Chooses the order.
        shuffle: False gives the records in their own order.
    """
    return Indexed(source, global_batch_size, seed, shuffle)


class Indexed(Input):
    _mirrored = True  # Its position is the same on all workers.
    _has_own_shards = False

    def __init__(self, source: Any, batch_size: int, seed: int, shuffle: bool) -> None:
        if not is_count(batch_size, 1):
            raise ConfigError(
                f"global_batch_size must be a whole number above 0, not {batch_size!r}."
            )
        if not is_count(seed, 0):
            raise ConfigError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        super().__init__()
        internals.accept_input(Input)
        self._source = _map(_readable, source)
        sizes: list[int] = []
        _map(lambda column: sizes.append(len(column)), self._source)
        if len(set(sizes)) != 1 or not sizes[0]:
            raise ConfigError(f"The source's arrays need one length above 0, but have {sizes}.")
        self._size, self._batch_size = sizes[0], int(batch_size)
        self._seed = int(seed) if shuffle else None
        self._position = 0
        self._planned = range(0)
        self._plan = np.empty((0, batch_size), np.int64)

    def _batches_per_epoch(self) -> int:
        return -(-self._size // self._batch_size)

    def _batches_left(self) -> int:
        return self._batches_per_epoch() - self._position % self._batches_per_epoch()

    def _draw(self) -> Any:
        current = strategy.current()
        replicas = current.num_replicas_in_sync
        if replicas > self._batch_size:
            raise ConfigError(f"global_batch_size must be at least the {replicas} replicas.")
        shares = np.array_split(self._records(self._position), replicas)

        def load(context: tf.distribute.experimental.ValueContext) -> Any:
            records = shares[context.replica_id_in_sync_group]
            return _map(lambda column: _gather(column, records), self._source)

        batch = current.experimental_distribute_values_from_function(load)
        self._position += 1
        local = current.experimental_local_results(batch)
        if pool.may_resize():
            self._check_largest_group(len(local))
        return local[0] if len(local) == 1 else batch  # Plain tensors suit any code.

    def _check_largest_group(self, replicas_each: int) -> None:
        if (most := replicas_each * pool.sizes()[-1]) > self._batch_size:
            raise pool.refusal(
                f"a global_batch_size of {self._batch_size} leaves no record to some of the {most} "
                "replicas that the largest group has.",
                "Raise it, or lower --max_hosts.",
            )

    def _records(self, position: int) -> np.ndarray:
        if position not in self._planned:
            self._planned = range(position, position + max(_PLANNED_RECORDS // self._batch_size, 1))
            places = np.arange(position * self._batch_size, self._planned.stop * self._batch_size)
            if self._seed is None:
                records = places % self._size
            else:
                records = shuffled(places, self._size, self._seed)
            self._plan = records.reshape(-1, self._batch_size)
        return np.asarray(self._plan[position - self._planned.start])

    def _sample(self) -> str:
        """Of arrays only, since reading any other source may be slow, or draw random numbers."""
        records, marks = np.linspace(0, self._size - 1, _SAMPLED_RECORDS, dtype=int), []

        def mark(column: Any) -> None:
            if isinstance(column, np.ndarray):
                rows = column[records]
                content = repr(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes()
                marks.append(checksum(content))

        _map(mark, self._source)
        return "".join(sorted(marks))

    def _order(self) -> dict[str, int | None]:
        return {"records": self._size, "global_batch_size": self._batch_size, "seed": self._seed}

    def get_state(self) -> dict[str, int | None]:
        return {"position": self._position, **self._order()}

    def set_state(self, state: dict[str, Any]) -> None:
        saved = {key: state.get(key) for key in self._order()}
        if saved != self._order():
            raise CheckpointError(
                f"The input was {saved} when saved and is {self._order()} now, so its position "
                "means nothing. Change it back, or use a new run directory. A global batch size "
                "must not depend on the number of workers."
            )
        self._position = state["position"]


def _map(function: Any, source: Any) -> Any:
    """Like `tf.nest.map_structure`, but a list is a column of records."""
    if isinstance(source, Mapping):
        return {key: _map(function, column) for key, column in source.items()}
    if isinstance(source, tuple):
        columns = [_map(function, column) for column in source]
        return type(source)(*columns) if hasattr(source, "_fields") else tuple(columns)
    return function(source)


def _readable(column: Any) -> Any:
    if tf.is_tensor(column) or hasattr(column, "to_numpy"):  # pandas's [] takes labels, not rows
        column = np.asarray(column)
    scalar = isinstance(column, str | bytes) or getattr(column, "ndim", None) == 0
    if scalar or not (hasattr(column, "__len__") and hasattr(column, "__getitem__")):
        raise ConfigError(
            f"data.indexed needs arrays, or an object with __len__ and __getitem__, not "
            f"{type(column).__name__}."
        )
    return column


def _gather(column: Any, records: np.ndarray) -> Any:
    if isinstance(column, np.ndarray):
        return tf.convert_to_tensor(column[records])
    rows = [column[record] for record in records.tolist()]
    return tf.nest.map_structure(lambda *values: tf.convert_to_tensor(np.stack(values)), *rows)
