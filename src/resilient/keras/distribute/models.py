"""Wrappers of a Keras 3 model's methods. They are called only for models under our strategy."""

from typing import Any

import keras
import tensorflow as tf

from resilient.errors import ConfigError
from resilient.keras.distribute import internals, steps
from resilient.log import warn_once
from resilient.runtime import datasets, private
from resilient.runtime.walk import walk


def _several(model: Any) -> bool:
    return model.distribute_strategy.num_replicas_in_sync > 1


def compile_in_scope(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with model.distribute_strategy.scope():
        return original(model, *args, **kwargs)


def build(original: Any, model: Any, iterator: Any = None, data_batch: Any = None) -> None:
    """Builds from this worker's part of a batch, since only shapes matter."""
    if iterator is not None:
        data_batch = _first_batch(model, iterator)
    _take_into_scope(model)
    part = steps.local_parts(model.distribute_strategy, data_batch)[0]
    try:
        if type(model).call is not keras.Model.call:  # A GAN may have only a train_step.
            original(model, data_batch=part)
    except (ValueError, RuntimeError, TypeError):
        # Keras takes a batch for dense (x, y, weights), and on one worker doesn't build this way.
        usual = all(isinstance(c, tf.Tensor | tf.TensorSpec | None) for c in tf.nest.flatten(part))
        if usual and type(model).train_step is keras.Model.train_step:
            raise


def _take_into_scope(model: Any) -> None:
    """Makes the variables of optimizers and metrics anew, if they were made outside the scope."""
    strategy, found = model.distribute_strategy, walk({"model": model}, strict=False)
    for owner in [*found.optimizers.values(), *found.metrics.values()]:
        for variable in owner.variables:
            if not isinstance(private.inner_variable(variable), tf.distribute.DistributedValues):
                value = variable.numpy()
                if variable.aggregation == "sum":  # Each replica would count it once more.
                    value = value * 0
                with strategy.scope():
                    internals.make_anew(variable, value)
    for optimizer in found.optimizers.values():
        internals.set_strategy(optimizer, strategy)
    outside = [
        name
        for name, variable in found.variables.items()
        if variable.value.trainable and not variable.slot
        if not isinstance(variable.value, tf.distribute.DistributedValues)
        if getattr(variable.outer, "trainable", True)
    ]
    if outside and model.optimizer and not model.optimizer.built:
        raise ConfigError(
            f"{outside[0]} was made outside strategy.scope(), but its model inside. Move the line "
            "that makes, builds or loads that layer into the scope."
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
    unsynchronized = any(
        isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and not layer.synchronized
        for layer in internals.layers(model)
    )
    if unsynchronized and _several(model) and step == model.train_step:
        warn_once(
            "BatchNormalization sees only its own replica's rows, so its statistics differ "
            "between workers, and from one worker's. Give it synchronized=True."
        )
    return steps.make_function(model, step)


def refuses_jit(original: Any, model: Any) -> bool:
    return False


def predict(original: Any, model: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, tf.data.Dataset):  # Split by files, the rows would come back interleaved.
        x = datasets.split_by_rows(x, always=True)
    return original(model, x, *args, **kwargs)


def predict_on_batch(original: Any, model: Any, x: Any) -> Any:
    """Keras would return every replica's copy of the rows."""
    if not _several(model):
        return original(model, x)
    rows = next(column.shape[0] for column in tf.nest.flatten(x) if column is not None)
    return model.predict(x, batch_size=rows, verbose=0)
