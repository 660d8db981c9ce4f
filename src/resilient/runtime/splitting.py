"""How input is split between workers, and the ways of splitting it that spoil a run."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from resilient.errors import ConfigError
from resilient.log import warn_once
from resilient.runtime import datasets, feed, pool, private
from resilient.runtime.tap import Tap

_WARNING = (
    "A shuffle with no seed comes before the split between workers, so each takes its part from "
    "another order: some rows are seen twice, and others never. Give it a seed, or call "
    "keras.utils.set_random_seed(0) at the top of the script."
)
STREAMED = "comes from data.streamed"
NOT_BY_ROWS = "is not split between the workers by rows, but by files or not at all"
_REMEDY = (
    "Use data.indexed, or give all workers one dataset of global batches, with its "
    "auto_shard_policy set to DATA."
)

own_shards: set[str] = set()  # what `has_own_shards` has said of the script's distributed datasets


def watch(strategy: Any, workers: int) -> None:
    distribute = strategy.experimental_distribute_dataset
    from_function = strategy.distribute_datasets_from_function

    @functools.wraps(distribute)
    def checking(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        by_rows = _can_read(dataset) and datasets.is_split_by_rows(dataset)
        if by_rows and workers > 1 and datasets.shuffles_unseeded(dataset):
            warn_once(_WARNING)
        by_keras = sys._getframe(1).f_globals.get("__name__", "").startswith("keras.")
        if by_keras or not (pool.may_resize() and _can_read(dataset)):
            return distribute(dataset, *args, **kwargs)
        tap = Tap(dataset) if by_rows and workers > 1 else None
        distributed = distribute(tap.dataset if tap else dataset, *args, **kwargs)
        distributed.resilient_tap = tap
        return _noted(distributed)

    @functools.wraps(from_function)
    def checking_function(dataset_fn: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        def make(context: Any) -> Any:
            dataset = dataset_fn(context)
            stages = datasets.stages(dataset) if _can_read(dataset) and workers > 1 else ()
            shards = (each for each in stages if private.shards(each))
            if any(map(datasets.shuffles_unseeded, shards)):
                warn_once(_WARNING)
            return dataset

        return _noted(from_function(make, *args, **kwargs))

    strategy.experimental_distribute_dataset = checking
    strategy.distribute_datasets_from_function = checking_function


def _can_read(dataset: Any) -> bool:
    """A dataset that is made while tracing has seeds with no value yet."""
    return isinstance(dataset, tf.data.Dataset) and tf.executing_eagerly()


def _noted(distributed: Any) -> Any:
    if pool.may_resize() and (why := has_own_shards(distributed)):
        own_shards.add(why)
    return distributed


def has_own_shards(data: Any) -> str:
    """Why each worker reads a part of `data` of its own, if that shows without reading it."""
    if isinstance(data, feed.Input):
        return STREAMED if data._has_own_shards else ""
    if isinstance(data, tf.distribute.DistributedDataset):
        if private.is_from_function(data):
            return "comes from distribute_datasets_from_function"
        roots = private.undistributed(data)
        if not all(map(datasets.is_split_by_rows, roots)):
            return NOT_BY_ROWS
        return next(filter(None, map(has_own_shards, roots)), "")
    # Other numbers of shards may only hold rows out. Comparing the workers' batches tells.
    stages = datasets.stages(data) if isinstance(data, tf.data.Dataset) else ()
    return "is sharded by worker" if 1 in map(private.shards, stages) else ""


def refusal(what: str, why: str) -> ConfigError:
    return pool.refusal(f"{what} {why}, so its batches would change with their number.", _REMEDY)


def judge(what: str, data: Any) -> None:
    """Refuses input whose global batches a resize would change."""
    if pool.may_resize() and (why := has_own_shards(data)):
        raise refusal(what, why)


def compare_workers(what: str, data: Any, share: Callable[[list[int]], Iterable[Any]]) -> None:
    """Goes on from `judge`, once a batch is drawn. `share` gives all workers' numbers."""
    tap = getattr(data, "resilient_tap", None)
    if tap and not set.intersection(*map(set, share(tap.checksums()))):
        raise refusal(what, "differs between the workers")
