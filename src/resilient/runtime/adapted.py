"""What a model computes with that is in no variable: statistics, vocabularies and tables.

Each class gives and takes one object's part. The layers are those of either Keras.
"""

import weakref
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from resilient.runtime import private
from resilient.store.arrays import pack, unpack

# A static table never changes, and every snapshot would read it again.
_contents: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class Adapted:
    restorable = True

    def __init__(self, item: Any) -> None:
        self.item = item

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def derive(self) -> None:
        """Works out again what follows from the variables, which have just been restored."""

    def adopt(self, state: Any) -> bool:
        """Takes another worker's state if it differs only by rounding, and tells whether it did."""
        return False


class Statistics(Adapted):
    """`Normalization` computes with constants that it has copied from its variables."""

    _NAMES = "mean", "variance"

    def get(self) -> Any:
        if getattr(self.item, "mean", None) is None:
            return None
        return {name: np.asarray(getattr(self.item, name)) for name in self._NAMES}

    def set(self, state: Any) -> None:
        for name, value in (state or {}).items():
            setattr(self.item, name, tf.constant(value, self.item.compute_dtype))
            if (given := getattr(self.item, f"input_{name}")) is not None:  # for its config
                value = value.reshape(-1)[: np.size(given)].reshape(np.shape(given))
                setattr(self.item, f"input_{name}", value.astype("float64"))

    def derive(self) -> None:
        self.item.finalize_state()

    def adopt(self, state: Any) -> bool:
        if not (mine := self.get()) or not state or mine["mean"].shape != state["mean"].shape:
            return False
        spread = np.sqrt(state["variance"]) + np.abs(state["mean"])
        limits = {"mean": 1e-4 * spread, "variance": 1e-4 * spread**2}
        if any(np.any(np.abs(mine[name] - state[name]) > limits[name]) for name in self._NAMES):
            return False
        self.set(state)
        for name in self._NAMES if self.item.input_mean is None else ():
            variable = getattr(self.item, f"adapt_{name}")
            variable.assign(state[name].reshape(variable.shape))
        return True


class Bins(Adapted):
    def get(self) -> Any:
        boundaries = self.item.bin_boundaries
        return None if boundaries is None else np.array(boundaries, "float64")

    def set(self, state: Any) -> None:
        self.item.bin_boundaries = None if state is None else state.tolist()


class Vocabulary(Adapted):
    """That of `StringLookup` and `IntegerLookup`, and so of `TextVectorization`."""

    def get(self) -> Any:
        return _content(self.item.lookup_table, by_key=self.item.invert)

    def set(self, state: Any) -> None:
        layer, (keys, values) = self.item, unpack(state)
        tokens = values if layer.invert else keys
        make = private.keras_attribute(layer, "_lookup_table_from_tokens")
        layer.lookup_table = make(tf.constant(tokens, layer.vocabulary_dtype))
        layer._frozen_vocab_size = layer.vocabulary_size()
        if layer.input_vocabulary is not None:  # for its config
            layer.input_vocabulary = layer.get_vocabulary()

    def derive(self) -> None:
        if hasattr(self.item, "idf_weights_const"):
            self.item.idf_weights_const = self.item.idf_weights.value()


class Table(Adapted):
    """A `tf.lookup.StaticHashTable` can be filled only once, so it can only be compared."""

    restorable = False

    def get(self) -> Any:
        return xxhash.xxh3_64_hexdigest(_content(self.item, by_key=True))


KINDS: dict[str, type[Adapted]] = {
    "tensorflow.StaticHashTable": Table,
    **{
        f"{package}.{layer}": kind
        for package in ("keras", "tf_keras")
        for layer, kind in [
            ("Normalization", Statistics),
            ("Discretization", Bins),
            ("IndexLookup", Vocabulary),
        ]
    },
}


def _content(table: Any, *, by_key: bool) -> bytes:
    if table not in _contents:
        columns = [each.numpy() for each in table.export()] if table.size() else [np.zeros(0)] * 2
        order = np.argsort(columns[0 if by_key else 1])
        _contents[table] = pack([column[order] for column in columns])
    return _contents[table]
