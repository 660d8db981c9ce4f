"""Switches on what Keras 3 needs to train under a MultiWorkerMirroredStrategy."""

import functools
from typing import Any

import tensorflow as tf

from resilient.errors import ConfigError
from resilient.keras.distribute import internals, shares
from resilient.log import log

_ENTRY_POINTS = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"


@functools.cache
def enable() -> None:
    """Wraps parts of Keras 3, once. Under any other strategy, or none, they do as before."""
    try:
        import keras
    except ImportError:  # It, or the backend that it is set to, isn't installed.
        return
    if keras.__version__.startswith("2.") or keras.backend.backend() != "tensorflow":
        return
    try:
        internals.check()
    except ConfigError as error:
        _refuse(keras, str(error))
        return
    from resilient.keras.distribute import models

    part = internals.locate
    _wrap_model(*part("build"), models.build)
    _wrap_model(*part("make_function"), models.make_function)
    _wrap_model(keras.Model, "compile", models.compile_in_scope)
    _wrap_model(keras.Model, "predict", models.predict)
    _wrap_model(keras.Model, "predict_on_batch", models.predict_on_batch)
    _wrap(*part("epochs"), models.epochs)
    _wrap(*part("scale_loss"), shares.leave_unscaled)
    _wrap(*part("unscale_loss"), shares.leave_unscaled)
    _wrap(*part("reduce_loss"), shares.reduce_loss)
    _wrap(*part("moments"), shares.moments)
    _wrap(*part("sum_gradients"), shares.already_summed)
    _wrap(keras.optimizers.Optimizer, "apply", shares.apply)
    _wrap(keras.optimizers.LossScaleOptimizer, "apply", shares.apply)
    _wrap(keras.metrics.Mean, "update_state", shares.update_mean)
    _wrap(keras.random.SeedGenerator, "next", shares.next_seed)
    _wrap(tf.nn, "compute_average_loss", shares.average_loss)
    _wrap(tf.nn, "scale_regularization_loss", shares.regularization_loss)


def _refuse(keras: Any, message: str) -> None:
    """Only a script that goes on to use Keras's loops on several replicas has to stop."""
    log.warning("Keras models won't train as they do on one worker. %s", message)

    def refuse(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.distribute_strategy.num_replicas_in_sync > 1:
            raise ConfigError(message)
        return original(model, *args, **kwargs)

    for name in _ENTRY_POINTS:
        _wrap_model(keras.Model, name, refuse)


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)`."""
    if name == "compile":  # Keras loads no optimizer for a class that seems to override it.
        owner = next(base for base in owner.__mro__ if name in vars(base))
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _wrap_model(owner: Any, name: str, wrapper: Any) -> None:
    def if_ours(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if shares.is_ours(model.distribute_strategy):
            return wrapper(original, model, *args, **kwargs)
        return original(model, *args, **kwargs)

    _wrap(owner, name, if_ours)
