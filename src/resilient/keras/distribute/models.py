"""Wrappers of a Keras 3 model's methods. They are called only for models under our strategy."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from resilient.errors import ConfigError
from resilient.keras.distribute import internals, shares, steps
from resilient.log import log
from resilient.runtime import private


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _several(model: Any) -> bool:
    return model.distribute_strategy.num_replicas_in_sync > 1


def compile_in_scope(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with model.distribute_strategy.scope():
        return original(model, *args, **kwargs)


def build(original: Any, model: Any, iterator: Any = None, data_batch: Any = None) -> None:
    """Builds from this worker's part of a batch, since only shapes matter."""
    if iterator is not None:
        data_batch = _first_batch(model, iterator)
    if type(model).call is not keras.Model.call:  # A GAN may have only a train_step.
        part = steps.local_parts(model.distribute_strategy, data_batch)[0]
        original(model, data_batch=part)
    if _several(model):
        for owner in filter(None, [model.optimizer, *model.metrics]):
            inner = map(private.inner_variable, owner.variables)
            if not all(isinstance(v, tf.distribute.DistributedValues) for v in inner):
                raise ConfigError(
                    f"{owner.name!r} was made outside strategy.scope(), so each worker would keep "
                    "its own. Make optimizers and metrics in the scope, as you do the model."
                )


def _first_batch(model: Any, epochs: Any) -> Any:
    """Its description if that will do: an iterator reads ahead, and a generator would lose that."""
    spec = private.local_spec(internals.source(epochs).element_spec)
    shapes = [each.shape for each in tf.nest.flatten(spec) if each is not None]
    known = all(s.rank is not None and (model.built or s[1:].is_fully_defined()) for s in shapes)
    batch = spec if known else next(next(iter(epochs))[2], None)
    if batch is None or epochs.num_batches == 0:
        raise ConfigError("The input has no batches. Is it smaller than a batch that it drops?")
    return batch


def make_function(original: Any, model: Any, step: Any) -> Any:
    if _several(model):
        if model.jit_compile:
            _warn_once("jit_compile=True is ignored in fit and evaluate on several replicas.")
        if step == model.train_step and any(
            isinstance(layer, keras.layers.BatchNormalization)
            and layer.trainable
            and not layer.synchronized
            for layer in internals.layers(model)
        ):
            _warn_once(
                "BatchNormalization sees only its own replica's rows, so its statistics differ "
                "between workers, and from one worker's. Give it synchronized=True."
            )
    return steps.make_function(model, step)


def predict(original: Any, model: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, tf.data.Dataset):  # Split by files, the rows would come back interleaved.
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.DATA
        )
        x = x.with_options(options)
    return original(model, x, *args, **kwargs)


def predict_on_batch(original: Any, model: Any, x: Any) -> Any:
    """Keras would return every replica's copy of the rows."""
    if not _several(model):
        return original(model, x)
    rows = next(column.shape[0] for column in tf.nest.flatten(x) if column is not None)
    return model.predict(x, batch_size=rows, verbose=0)


class _Order:
    """Shuffles arrays by worker 0's seed and the number of iterators made, and nothing else."""

    def __init__(self) -> None:
        self._seed = self._number = 0
        self._numbers = itertools.count()
        self._read = steps.make_reader()

    def shuffle(self, rows: Any) -> Any:
        key = tf.numpy_function(lambda: np.array([self._seed, self._number]), [], tf.int64)
        return tf.random.experimental.stateless_shuffle(rows, tf.ensure_shape(key, [2]))

    def over(self, strategy: Any, dataset: Any) -> "_Order":
        # With no seed, a random one would give a restarted run another order.
        mine = tf.constant([internals.global_seed() or 0], tf.int64)
        seeds = strategy.experimental_distribute_values_from_function(lambda _: mine)
        self._seed, self._dataset = int(strategy.gather(seeds, 0)[0]), dataset
        self.element_spec = dataset.element_spec
        return self

    def __iter__(self) -> Iterator[Any]:
        return self._batches(next(self._numbers))

    def _batches(self, number: int) -> Iterator[Any]:
        self._number = number
        yield from self._read(iter(self._dataset))


def epochs(original: Any, iterator: Any, *args: Any, **options: Any) -> None:
    """Keras fixes the order of arrays when it makes their dataset, so every epoch repeats it."""
    strategy = options.get("distribute_strategy")
    if not (shares.is_ours(strategy) and options.get("shuffle")):
        return original(iterator, *args, **options)
    order = _Order()
    adapter = internals.shuffling_adapter(options, order.shuffle)
    original(iterator, *args, **{**options, "x": adapter})
    if internals.is_array_adapter(adapter):
        internals.wrap_source(iterator, functools.partial(order.over, strategy))
