"""Warns of input that the workers shuffle differently before each keeps its part."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from resilient.log import warn_once
from resilient.runtime import datasets

_WARNING = (
    "A shuffle with no seed comes before the split between workers, so each takes its part from "
    "another order: some rows are seen twice, and others never. Give it a seed, or call "
    "keras.utils.set_random_seed(0) at the top of the script."
)


def watch(strategy: Any) -> None:
    distribute = strategy.experimental_distribute_dataset
    from_function = strategy.distribute_datasets_from_function

    @functools.wraps(distribute)
    def checking(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        unseeded = _can_read(dataset) and datasets.shuffles_unseeded(dataset)
        if unseeded and datasets.is_split_by_rows(dataset):
            warn_once(_WARNING)
        return distribute(dataset, *args, **kwargs)

    @functools.wraps(from_function)
    def checking_function(dataset_fn: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        def make(context: Any) -> Any:
            dataset = dataset_fn(context)
            stages = datasets.stages(dataset) if _can_read(dataset) else ()
            shards = (each for each in stages if type(each).__name__ == "_ShardDataset")
            if any(map(datasets.shuffles_unseeded, shards)):
                warn_once(_WARNING)
            return dataset

        return from_function(make, *args, **kwargs)

    strategy.experimental_distribute_dataset = checking
    strategy.distribute_datasets_from_function = checking_function


def _can_read(dataset: Any) -> bool:
    """A dataset that is made while tracing has seeds with no value yet."""
    return isinstance(dataset, tf.data.Dataset) and tf.executing_eagerly()
