"""Whether the data of an epoch was made for that epoch, and whether a restart can repeat it.

A dataset that the script keeps has another order in each epoch, so a restart must move it on. One
that the script makes in each epoch has no past.
"""

import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from resilient import inexact
from resilient.errors import ConfigError
from resilient.inexact import Reason
from resilient.runtime import datasets, feed, private, strategy

_BEGINS_PASS = "MakeIterator", "MultiDeviceIteratorInit", "ReduceDataset", "DatasetToSingleElement"


class Moment:
    """The start of an epoch."""

    def __init__(self) -> None:
        self.inputs = {id(each) for each in feed.inputs}
        self.tensors = private.tensors_made()
        self.seeds = private.op_seeds()


class Origin:
    def __init__(self, data: Any, began: Moment) -> None:
        self.data, self._began = data, began
        self.replicas: int = strategy.current().num_replicas_in_sync
        if isinstance(data, feed.Input):
            self._roots: list[Any] = []
        elif isinstance(data, tf.distribute.DistributedDataset):
            self._roots = private.undistributed(data)
        elif isinstance(data, tf.data.Dataset):
            self._roots = [data]
        else:
            raise ConfigError(
                "batches() takes an input from resilient.data, or a plain or distributed tf.data "
                f"dataset, not a {type(data).__name__}. Pass arrays to resilient.data.indexed. Put "
                "a wrapper such as a progress bar around batches(), not inside it."
            )
        self._stages = [stage for root in self._roots for stage in datasets.stages(root)]
        self._shuffles = list(filter(private.reshuffles, self._stages))

    def _is_old(self, stage: Any) -> bool:
        return private.made_at(stage) < self._began.tensors

    @property
    def is_new(self) -> bool:
        """Whether the script has made the data in this epoch, even if from older parts."""
        if isinstance(self.data, feed.Input):
            return id(self.data) not in self._began.inputs
        return not all(map(self._is_old, self._roots))

    @property
    def lasting(self) -> Any:
        """The part of the data that earlier epochs may have moved on, or None."""
        if self._shuffles:
            return self._shuffles[0] if all(map(self._is_old, self._shuffles)) else None
        return None if self.is_new else self.data

    @property
    def length(self) -> int:
        """The batches in an epoch, or 0 if that isn't known."""
        if isinstance(self.data, feed.Input):
            return self.data._batches_per_epoch() or 0
        if isinstance(self.data, tf.data.Dataset):
            return max(int(self.data.cardinality()), 0)
        return max(int(self.data.cardinality), 0)

    def report_what_cannot_repeat(self) -> None:
        new = [stage for stage in self._stages if not self._is_old(stage)]
        if any(map(private.shuffles_unseeded, self._stages)):
            _report("has a shuffle without a seed. Pass seed= to shuffle() and list_files()")
        elif any(map(private.is_shuffle, new)) and private.op_seeds() != self._began.seeds:
            _report("gets a new shuffle in each epoch, with no seed of its own. Pass seed=epoch")
        elif len({*map(self._is_old, self._shuffles)}) > 1:
            _report("mixes a shuffle made in the epoch with an older one. Make both in one place")
        for root in self._roots:
            datasets.report_races(root)

    def watch_other_readers(self) -> Callable[[], None]:
        """Reports other code's passes over the data, which a restart would not make again.

        Gives the function that ends the watch.
        """
        if not (self._shuffles and self.lasting is not None):
            return lambda: None
        ours = set(map(id, self._shuffles))

        def see(kind: str, *_: Any) -> None:
            read = private.dataset_being_read(sys._getframe()) if kind in _BEGINS_PASS else None
            if read is not None and ours & set(map(id, datasets.stages(read))):
                _report(
                    "is also read by other code, which moves its shuffle on. Evaluate on a "
                    "dataset that doesn't share that shuffle"
                )

        return private.watch_ops(see)


def _report(problem: str) -> None:
    message = f"THIS RUN IS NOT EXACT: the data of loop.batches() {problem}."
    inexact.report(Reason.RANDOMNESS, f"{message} Or else a restart changes the order of records.")
