"""What the script has chosen that changes no shape, to compare it with the last start's choice."""

import functools
import inspect
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resilient import inexact
from resilient.inexact import Reason
from resilient.log import listing, log
from resilient.runtime import private
from resilient.runtime.alike import Share
from resilient.runtime.walk import Contents, is_users
from resilient.store.arrays import Array

_RATE = "learning_rate"
# These differ from start to start without harm, or are restored.
_IGNORED = frozenset(["name", "seed", "trainable", "autocast", "mean", "variance", "vocabulary"])

# For each optimizer, the rate that the script chose, and the one that the last loop left it with.
_left: weakref.WeakKeyDictionary[Any, tuple[float, float]] = weakref.WeakKeyDictionary()


class Hyperparameters:
    """Made before a restore, while the objects are as the script has set them up."""

    def __init__(self, found: Contents) -> None:
        optimizers = found.all_optimizers()
        self._rates = {n: each for n, each in optimizers.items() if _rate(each) is not None}
        layers = found.all_layers()
        adapted = {id(each.item) for each in found.adapted.values()}
        self.notes: dict[str, Any] = {
            "rates": {name: _chosen_rate(each) for name, each in self._rates.items()},
            "arguments": {
                name: _arguments(each)
                for name, each in (layers | optimizers).items()
                if id(each) not in adapted
            },
            "constants": {
                f"{name}/{attribute}": Array.of(np.asarray(value)).fingerprint
                for name, layer in layers.items()
                for attribute, value in vars(layer).items()
                if is_users(type(layer)) and _is_constant(value)
            },
        }
        self._said: set[str] = set()

    def is_new(self, optimizer: str, before: Mapping[str, Any]) -> bool:
        """Whether the optimizer of this name is of another class than it was."""
        old, new = (notes.get("arguments", {}).get(optimizer) for notes in (before, self.notes))
        return not (old and new) or old["class"] != new["class"]

    def resume(self, before: Mapping[str, Any], afresh: Collection[str], *, resized: bool) -> None:
        """After a restore: puts a changed learning rate back in force, and names other changes."""
        for name, optimizer in self._rates.items():
            old, new = before.get("rates", {}).get(name), self.notes["rates"][name]
            saved = _rate(optimizer)
            if not before and saved != new:
                self._say(
                    f"The checkpoint is from a release that didn't note the script's learning "
                    f"rate, so {name} goes on at the saved {saved:g}, not at {new:g}. A change "
                    "takes effect from the next checkpoint on."
                )
            elif old not in (None, new) and saved is not None:
                for copy in private.copies(_rate_variable(optimizer)):
                    private.assign(copy, np.asarray(new, copy.dtype.as_numpy_dtype))
                reached = f" Training had taken it to {saved:g}." * (saved not in (old, new))
                self._say(
                    f"The script has changed the learning rate of {name} from {old:g} to {new:g}, "
                    f"and training goes on at {new:g}.{reached}"
                )
                if resized:
                    _report_scaled(f"the learning rate of {name}")
        changes = [
            f"{name}: {key} was {old[key]}, and is now {value}"
            for name, arguments in self.notes["arguments"].items()
            if (old := before.get("arguments", {}).get(name)) and name not in afresh
            for key, value in arguments.items()
            if old.get(key, value) != value
        ]
        if changes:
            self._say(
                "The script has changed since the checkpoint. Training goes on from the saved "
                f"state, with the new settings:{listing(changes)}"
            )
            if resized:
                _report_scaled("a setting of an optimizer or a layer")
        constants = before.get("constants", {})
        self._report_constants(
            [n for n, mark in self.notes["constants"].items() if constants.get(n, mark) != mark],
            "from the last start's",
        )

    def compare_workers(self, share: Share) -> None:
        marks = share([f"{name} {mark}" for name, mark in self.notes["constants"].items()])
        differing = {mark.partition(" ")[0] for other in marks for mark in {*other} ^ {*marks[0]}}
        self._report_constants(sorted(differing), "between the workers")

    def _report_constants(self, names: list[str], how: str) -> None:
        if names:
            inexact.report(
                Reason.OTHER_MODEL,
                f"THIS RUN IS NOT EXACT: arrays that layers keep outside their variables differ "
                f"{how}: {', '.join(names)}. Seed them, or keep them in add_weight(..., "
                "trainable=False).",
            )

    def _say(self, message: str) -> None:
        if message not in self._said:  # A loop may restore more than once.
            self._said.add(message)
            log.warning("%s", message)

    def close(self) -> None:
        for name, optimizer in self._rates.items():
            if (rate := _rate(optimizer)) is not None:
                _left[optimizer] = self.notes["rates"][name], rate


def _report_scaled(what: str) -> None:
    inexact.report(
        Reason.WORKER_COUNT,
        f"THIS RESUME IS NOT EXACT: {what} has changed together with the number of replicas. If "
        "the script works it out from that number, the result differs by more than rounding.",
    )


def _rate_variable(optimizer: Any) -> Any:
    rate = vars(optimizer).get(f"_{_RATE}")
    return rate if isinstance(rate, tf.Variable) else getattr(rate, "_value", None)


def _rate(optimizer: Any) -> float | None:
    variable = _rate_variable(optimizer)
    return None if variable is None else float(private.copies(variable)[0].numpy())


def _chosen_rate(optimizer: Any) -> float | None:
    """A rate that an earlier loop of this process has lowered is no new choice of the script's."""
    chosen, left = _left.get(optimizer, (None, None))
    return chosen if _rate(optimizer) == left else _rate(optimizer)


def _is_constant(value: Any) -> bool:
    return isinstance(value, np.ndarray | tf.__internal__.EagerTensor) and value.dtype != object


@functools.cache
def _parameters(kind: type) -> list[str]:
    inits = [vars(base).get("__init__") for base in kind.__mro__]
    names = {n for f in filter(inspect.isfunction, inits) for n in inspect.signature(f).parameters}
    return sorted(name for name in names - _IGNORED if not name.endswith("initializer"))


def _arguments(item: Any) -> dict[str, str]:
    """The attributes that bear the name of an argument of its constructor."""
    found = {"class": type(item).__name__}
    attributes = vars(item)
    for name in [*_parameters(item.__class__), "loss"]:
        if name in attributes and (text := _text(attributes[name], name)):
            found[name] = text
    if f"_{_RATE}" in attributes:
        found[_RATE] = _text(attributes[f"_{_RATE}"], _RATE) or "a number"
    if policy := getattr(item, "dtype_policy", None):
        found["dtype"] = policy.name
    return found


def _text(value: Any, name: str) -> str | None:
    if value is None or isinstance(value, bool | int | float | str):
        return f"{value:.12g}" if isinstance(value, float) else str(value)[:80]
    if _is_constant(value) or isinstance(value, np.generic):
        return f"an array with the checksum {Array.of(np.asarray(value)).checksum}"
    if isinstance(value, dict):
        return _text([list(item) for item in value.items()], name)
    if inspect.isfunction(value):
        return value.__name__
    if isinstance(value, list | tuple) and len(value) <= 16:
        items = [_text(item, name) for item in value]
        return f"[{', '.join(map(str, items))}]" if all(items) else None
    small = name in (_RATE, "loss") or name.endswith(("regularizer", "constraint"))
    if small and hasattr(value, "get_config"):
        attributes = vars(value) | vars(value).get("_fn_kwargs", {})
        texts = ((key, _text(attributes.get(key), key)) for key in _parameters(value.__class__))
        given = ", ".join(f"{key}={text}" for key, text in texts if text not in (None, "None"))
        return f"{type(value).__name__}({given})"
    return None
