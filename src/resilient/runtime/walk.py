"""Finds what there is to save in `state`, and names it by the path that leads to it.

The shortest path wins, so a name depends on neither Keras's numbering nor the order of `state`.
"""

import dataclasses
import enum
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from resilient.errors import ConfigError
from resilient.runtime import adapted, private
from resilient.runtime.adapted import Adapted


class Kind(enum.Enum):
    VARIABLE = enum.auto()
    STATEFUL = enum.auto()  # gives and takes its state as a whole
    LAYER = enum.auto()  # of Keras 3, as are the next two
    OPTIMIZER = enum.auto()
    KERAS_OTHER = enum.auto()
    TRACKABLE = enum.auto()
    CONTAINER = enum.auto()
    PLAIN = enum.auto()  # an object of the user's, searched when a module leads to it


class Stateful(NamedTuple):
    owner: Any
    get: Callable[[], Any]
    set: Callable[[Any], None]
    # Ours only: after `set`, yields after each piece of the work of getting back to its place.
    catch_up: Callable[[], Iterable[object]] = tuple
    position: Callable[[], Any] | None = None  # a stream's cheap state, equal on all workers
    mirrored: bool = False  # ours too: whether one worker's state may stand for another's


class Variable(NamedTuple):
    value: tf.Variable
    owner: Kind | None  # the kind of object that it belongs to
    slot: bool  # whether it belongs to an optimizer
    outer: Any  # Keras 3's wrapper of it, if it has one


@dataclass
class Contents:
    variables: dict[str, Variable] = field(default_factory=dict)
    objects: dict[str, Stateful] = field(default_factory=dict)
    layers: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)
    trackables: dict[str, Any] = field(default_factory=dict)
    adapted: dict[str, Adapted] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)  # of either Keras

    def all_layers(self) -> dict[str, Any]:
        """With those of tf_keras."""
        legacy = {
            n: t for n, t in self.trackables.items() if "tf_keras.Layer" in _bases(t.__class__)
        }
        return self.layers | {n: each for n, each in legacy.items() if n not in self.metrics}

    def all_optimizers(self) -> dict[str, Any]:
        """With those of tf_keras."""
        legacy = {n: t for n, t in self.trackables.items() if hasattr(type(t), "apply_gradients")}
        return self.optimizers | legacy

    def label(self, name: str) -> str:
        """An adapted layer's path, with the name by which the script knows it."""
        item: Any = getattr(self.adapted.get(name), "item", None)
        known = f" ({type(item).__name__} {item.name!r})" if _is_keras(item.__class__) else ""
        return name.removesuffix("/adapted") + known

    def forget_traces(self) -> None:
        """Has Keras trace its functions again, since they hold copies of adapted constants."""
        for layer in self.all_layers().values():
            for name in ("train_function", "test_function", "predict_function"):
                if name in vars(layer):
                    vars(layer)[name] = None


# Keras's own lists of an object's members. They name only what no attribute leads to.
_MEMBER_LISTS = frozenset(
    ["_layers", "_metrics", "_seed_generators", "_self_tracked_trackables", "_variables"]
    + ["_trainable_variables", "_non_trainable_variables", "_slots"]
    + ["_weights", "_trainable_weights", "_non_trainable_weights"]
)
# A checkpoint's count of its own saves is no training state; the rest only lead to the same again.
_IGNORED = frozenset(
    ["_steps_per_execution", "_test_counter", "_predict_counter"]  # tf_keras's own bookkeeping
    + ["_save_counter", "_functional", "_operations", "_operations_by_depth", "_nodes_by_depth"]
    + ["_inbound_nodes", "_outbound_nodes", "_trainable_variables_indices", "_tracked"]
)


def walk(roots: Mapping[str, Any], *, strict: bool = True) -> Contents:
    """Searches `roots`. If `strict`, whatever the user listed must be something we can save."""
    found = Contents()
    seen: dict[int, Any] = {}  # holds the objects, so that no id is used twice
    names = set()
    queue: deque[Any] = deque((name, roots[name], strict, None, False) for name in sorted(roots))
    last_resort: deque[Any] = deque()
    owner: Kind | None
    while queue or last_resort:
        name, item, listed, owner, slot = (queue or last_resort).popleft()
        kind = _kind(item.__class__)
        if kind is None or (kind is Kind.PLAIN and listed):
            if listed:
                raise ConfigError(_cannot_save(name, item))
            continue
        outer = item
        if kind is Kind.VARIABLE:
            item = tensorflow_variable(item)
        if id(item) in seen:
            continue
        if name in names:
            raise ConfigError(f"Two things in state have the name {name!r}. Rename one.")
        seen[id(item)] = item
        names.add(name)
        if kind is Kind.VARIABLE:
            found.variables[name] = Variable(item, owner, slot, outer)
            continue
        if kind is Kind.STATEFUL or _has_state_methods(item.__class__):
            found.objects[name] = _stateful(item)
        if kind is Kind.STATEFUL:
            continue
        for base in _bases(item.__class__) & adapted.KINDS.keys():
            found.adapted[f"{name}/adapted"] = each = adapted.KINDS[base](item)
            if isinstance(each, adapted.Vocabulary):  # Its table is accounted for.
                seen[id(item.lookup_table)] = item.lookup_table
        if _bases(item.__class__) & {"keras.Metric", "tf_keras.Metric"}:
            found.metrics[name] = item
        if kind is Kind.LAYER:
            found.layers[name] = item
        elif kind is Kind.OPTIMIZER:
            found.optimizers[name] = item
        elif kind is not Kind.KERAS_OTHER and private.is_trackable(type(item)):
            found.trackables[name] = item
        if kind is not Kind.CONTAINER:
            listed, owner, slot = False, kind, slot or hasattr(type(item), "apply_gradients")
        for key, child, member_list in _children(item, kind):
            if listed or _kind(child.__class__):
                entry = f"{name}/{key}", child, listed, owner, slot
                (last_resort if member_list else queue).append(entry)
    return found


def tensorflow_variable(variable: Any) -> tf.Variable:
    """The variable inside one of Keras 3's."""
    return variable if isinstance(variable, tf.Variable) else private.inner_variable(variable)


def attribute_key(attribute: str) -> str:
    return attribute.removeprefix("_self_").lstrip("_")


def _children(item: Any, kind: Kind) -> Iterator[tuple[str, Any, bool]]:
    if kind is Kind.CONTAINER:
        if isinstance(item, Mapping):
            keyed = [(k if isinstance(k, str | int) else n, k) for n, k in enumerate(item)]
            for label, key in sorted(keyed, key=lambda pair: str(pair[0])):
                yield str(label), item[key], False
        else:
            yield from ((str(index), child, False) for index, child in enumerate(item))
        return
    attributes = getattr(item, "__dict__", None) or {
        name: getattr(item, name, None) for name in getattr(item, "__slots__", ())
    }
    if _is_graph_of_layers(item.__class__):
        yield "layers", item.layers, False
    for attribute in sorted(a for a, child in attributes.items() if _kind(child.__class__)):
        member_list = attribute in _MEMBER_LISTS and _is_keras(item.__class__)
        if member_list or not (attribute in _IGNORED or attribute.startswith("_self_")):
            key = attribute_key(attribute)
            taken = key in attributes or (key == "layers" and _is_graph_of_layers(item.__class__))
            yield attribute if taken else key, attributes[attribute], member_list


@functools.cache
def _bases(kind: type) -> frozenset[str]:
    """Class names with their package, so that neither Keras need be imported to be known."""
    return frozenset(f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in kind.__mro__)


@functools.cache
def _is_keras(kind: type) -> bool:
    return any(base.startswith(("keras.", "tf_keras.")) for base in _bases(kind))


@functools.cache
def _is_graph_of_layers(kind: type) -> bool:
    return bool(_bases(kind) & {"keras.Functional", "keras.Sequential", "tf_keras.Functional"})


@functools.cache
def _kind(kind: Any) -> Kind | None:
    bases = _bases(kind)
    if issubclass(kind, tf.Variable) or "keras.Variable" in bases:
        return Kind.VARIABLE
    if "keras.Layer" in bases:
        return Kind.LAYER
    if "keras.BaseOptimizer" in bases:
        return Kind.OPTIMIZER
    if bases & {"keras.Metric", "keras.SeedGenerator", "keras.Loss"}:
        return Kind.KERAS_OTHER
    if private.saves_itself(kind) or issubclass(kind, np.random.Generator | random.Random):
        return Kind.STATEFUL
    # TensorFlow's proxies give these as `__class__`.
    if issubclass(kind, Mapping | list | tuple | deque) and not _has_state_methods(kind):
        return Kind.CONTAINER
    if private.is_trackable(kind):
        return Kind.TRACKABLE
    if _has_state_methods(kind):
        return Kind.STATEFUL
    return Kind.PLAIN if _may_hold_variables(kind) else None


@functools.cache
def _has_state_methods(kind: type) -> bool:
    return hasattr(kind, "get_state") and hasattr(kind, "set_state")


def _may_hold_variables(kind: type) -> bool:
    """Libraries' objects aren't searched: they lead on to half the process."""
    if issubclass(kind, types.SimpleNamespace | tf.train.ExponentialMovingAverage):
        return True
    ours = kind.__module__.startswith("resilient.")
    return (is_users(kind) or dataclasses.is_dataclass(kind)) and not ours


def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or sys.prefix
    return kind.__module__ == "__main__" or not file.startswith((sys.prefix, sys.base_prefix))


def _stateful(item: Any) -> Stateful:
    if isinstance(item, np.random.Generator):
        bits = item.bit_generator
        return Stateful(item, lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(item, random.Random):
        return Stateful(item, item.getstate, item.setstate)
    if hasattr(item, "get_state"):
        return Stateful(
            item,
            item.get_state,
            item.set_state,
            getattr(item, "_catch_up", tuple),
            getattr(item, "_position_state", None),
            getattr(item, "_mirrored", False),
        )
    return Stateful(item, lambda: private.serialize(item), lambda s: private.deserialize(item, s))


def _cannot_save(name: str, item: Any) -> str:
    if isinstance(item, tf.distribute.DistributedIterator):
        remedy = "Use an input from resilient.data."
    elif isinstance(item, int | float | np.ndarray | np.generic | tf.Tensor):
        remedy = "A plain value can't be set in place: keep it in a tf.Variable."
    else:
        remedy = "Give it get_state() and set_state(state) methods, or take it out of state."
    return f"state[{name!r}] is of type {type(item).__name__}, which can't be saved. {remedy}"
