"""Every use of Keras 3's private parts."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from resilient.errors import ConfigError

_TRAINER = "backend.tensorflow.trainer"
_ARRAYS = "trainers.data_adapters.array_data_adapter"
# Our name for each function that we wrap or call: its module under keras.src, and its path there.
_PARTS = {
    "build": (_TRAINER, "Trainer._maybe_symbolic_build"),
    "make_function": (_TRAINER, "Trainer._make_function"),
    "epochs": (_TRAINER, "TFEpochIterator.__init__"),
    "epoch_source": (_TRAINER, "TFEpochIterator._get_iterator"),
    "adapter": ("trainers.data_adapters", "get_data_adapter"),
    "shuffle": (_ARRAYS, "ArrayDataAdapter._tf_shuffle"),
    "seed": ("utils.rng_utils", "get_random_seed"),
    "reduce_loss": ("losses.loss", "reduce_weighted_values"),
    "scale_loss": ("losses.loss", "scale_loss_for_distribution"),
    "unscale_loss": ("losses.loss", "unscale_loss_for_distribution"),
    "sum_gradients": ("backend.tensorflow.optimizer", "TFOptimizer._all_reduce_sum_gradients"),
    "moments": ("layers.normalization.batch_normalization", "BatchNormalization._moments"),
    "layers": ("layers.layer", "Layer._flatten_layers"),
}


def moved(what: str) -> ConfigError:
    version = importlib.import_module("keras").__version__
    return ConfigError(
        f"Keras {version} has no {what}, which resilient relies on. Install Keras 3.16, which it "
        "was tested with, or a newer release of resilient."
    )


def locate(part: str) -> tuple[Any, str]:
    """The module or class that holds `part`, and its name there."""
    module, path = _PARTS[part]
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, importlib.import_module(f"keras.src.{module}"))
        getattr(owner, name)
    except (ImportError, AttributeError):
        raise moved(f"keras.src.{module}.{path}") from None
    return owner, name


def check() -> None:
    """Raises `ConfigError` unless every part is in its place."""
    for part in _PARTS:
        locate(part)


def _function(part: str) -> Any:
    return getattr(*locate(part))


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise moved(f"{type(owner).__name__}.{name}") from None


def inner_variable(variable: Any) -> Any:
    """Unlike `variable.value`, never a cast copy or a stand-in."""
    return _attribute(variable, "_value")


def trained_variables(optimizer: Any) -> list[Any]:
    return _attribute(optimizer, "_trainable_variables")


def layers(model: Any) -> list[Any]:
    """The model and its layers, at any depth."""
    return _function("layers")(model)


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was given."""
    return _function("seed")()


def shuffling_adapter(options: dict[str, Any], shuffle: Callable[[Any], Any]) -> Any:
    """A stand-in for an epoch iterator's `x`, which orders arrays by `shuffle`."""
    names = "x", "y", "sample_weight", "batch_size", "steps_per_epoch", "shuffle", "class_weight"
    adapter = _function("adapter")(**{name: options[name] for name in names if name in options})
    arrays, name = locate("shuffle")
    if isinstance(adapter, arrays):
        setattr(adapter, name, shuffle)
    return adapter


def is_array_adapter(adapter: Any) -> bool:
    return isinstance(adapter, locate("shuffle")[0])


def wrap_source(epochs: Any, wrap: Callable[[Any], Any]) -> None:
    """Replaces the iterable from which an epoch iterator makes its iterators."""
    epochs._distributed_dataset = wrap(_attribute(epochs, "_distributed_dataset"))
