"""The user's `state` as arrays, and back."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resilient.errors import CheckpointError, ConfigError
from resilient.log import listing, log, warn_inexact
from resilient.runtime import feed, late, private, strategy
from resilient.runtime.walk import Contents, Variable, walk
from resilient.store.arrays import OBJECT, Array, Role, Snapshot

_COPY = "@"  # "name@1" is a variable's value on this worker's second device


class LiveState:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping) or not all(isinstance(k, str) for k in entries):
            raise ConfigError('state must be a dict with names as keys, such as {"model": model}.')
        self._entries = entries
        self._initial = self._find()
        if not entries:
            raise ConfigError("state is empty, so nothing would be saved. Put the model in it.")
        strategies = (_strategy_of(v.value) for v in self._initial.variables.values())
        strategy.use(next(filter(None, strategies), None))
        # Restored values whose variables aren't made yet. Until then they are saved on as they are.
        self._waiting: dict[str, Array] = {}
        self._attachments: late.Attachments | None = None
        self._draws = {each: each._drawn for each in feed.inputs}

    def warn_of_unsaved_input(self) -> None:
        """After the first step, which shows what the training draws from."""
        saved = [stateful.get for stateful in self._find().objects.values()]
        if any(each._drawn > n and each.get_state not in saved for each, n in self._draws.items()):
            warn_inexact(
                "The first step drew from a resilient.data input that is not in state, so it will "
                "start again from its first batch after every restart. Add it to state."
            )

    def _find(self) -> Contents:
        return walk(self._entries)

    def snapshot(self, step: int, *, light: bool = False) -> Snapshot:
        """A `light` one has only the positions of streams, and not their iterators."""
        found = self._find()
        if missed := sorted(self._waiting.keys() & found.variables.keys()):
            raise CheckpointError(
                f"These variables were made in a way that kept us from restoring them:"
                f"{listing(missed)}\nMake them before the loop."
            )
        notes = late.describe(found, self._initial)
        notes["attached"] += self._waiting
        arrays = dict(self._waiting)
        wanted = []
        for name, variable in found.variables.items():
            role = _role(variable)
            copies = _copies(variable.value)
            # Updates keep a worker's copies of these equal. Others, like batch statistics, drift.
            if role is Role.TRAINABLE or (variable.slot and role is Role.MIRRORED):
                copies = copies[:1]
            wanted += [(_copy_name(name, index), role, copy) for index, copy in enumerate(copies)]
        values = private.read([copy for *_, copy in wanted])
        for (name, role, _), value in zip(wanted, values, strict=True):
            arrays[name] = Array.of(value, role)
        common = {n: Array.of_object(s.position()) for n, s in found.objects.items() if s.position}
        for name, stateful in found.objects.items():
            if light and name in common:
                continue
            try:
                arrays[name] = Array.of_object(
                    stateful.get(), Role.MIRRORED if stateful.mirrored else Role.LOCAL
                )
            except (TypeError, tf.errors.OpError) as error:
                raise ConfigError(
                    f"The state of {name!r} can't be saved: {error}. It may hold numbers, strings, "
                    "bytes, None and NumPy arrays, in lists, tuples and dicts."
                ) from error
        trainable = frozenset(
            n for n, v in found.variables.items() if v.value.trainable and not v.slot
        )
        return Snapshot(step, arrays, {"late": notes}, common, trainable)

    def streams(self) -> list[str]:
        return [name for name, stateful in self._find().objects.items() if stateful.position]

    def restore(self, snapshot: Snapshot, head_start: Mapping[str, Array]) -> None:
        """Sets all of the state, or, if names or shapes differ, none of it.

        A stream is first set to its older state in `head_start`, and skips on from there.
        """
        arrays, description = snapshot.arrays, snapshot.notes["late"]
        with strategy.current().scope():
            late.build(self._find, description)
        found = self._find()
        live = found.variables.keys() | found.objects.keys()
        absent = {name for name in arrays if _variable_name(name) not in live}
        waiting = {name for name in absent if _variable_name(name) in description["attached"]}
        problems = [
            *(
                f"{n}: {_describe(arrays[n])} in the checkpoint, not in state"
                for n in absent - waiting
            ),
            *_misfits(found, arrays),
        ]
        if problems:
            raise CheckpointError(_does_not_fit(snapshot.step, problems))
        for name, variable in found.variables.items():
            _assign(name, variable, arrays)
        for name, stateful in found.objects.items():
            if name in head_start:
                stateful.set(head_start[name].value())
            stateful.set(arrays[name].value())
        self._waiting = {
            n: dataclasses.replace(arrays[n], data=arrays[n].data.copy()) for n in sorted(waiting)
        }
        if waiting and not self._attachments:
            self._attachments = late.Attachments(found, self._restore_attached)

    def catch_up(self) -> Iterator[object]:
        """Finishes a restore. Yields now and then, equally often on all workers."""
        for stateful in self._find().objects.values():
            yield from stateful.catch_up()

    def _restore_attached(self, found: Contents) -> None:
        variables = {n: v for n, v in found.variables.items() if n in self._waiting}
        if problems := list(_misfits(Contents(variables), self._waiting)):
            raise CheckpointError(_does_not_fit(None, problems))
        for name, variable in variables.items():
            _assign(name, variable, self._waiting)
            for copy in _saved_copies(name, self._waiting):
                del self._waiting[copy]

    def close(self, *, trained: bool) -> None:
        if self._attachments:
            self._attachments.close()
        if self._waiting and trained:
            log.warning(
                "These variables of the checkpoint were never made again, so their values were "
                "kept but not used:%s",
                listing(list(self._waiting)),
            )


def _strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    return getattr(variable, "distribute_strategy", None)


def _copies(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    return tuple(variable.values) if _strategy_of(variable) else (variable,)


def _role(variable: Variable) -> Role:
    value = variable.value
    if value.synchronization is tf.VariableSynchronization.ON_READ:
        return Role.SUM if value.aggregation is tf.VariableAggregation.SUM else Role.MIRRORED
    if not _strategy_of(value):
        return Role.LOCAL
    return Role.TRAINABLE if value.trainable and not variable.slot else Role.MIRRORED


def _copy_name(name: str, index: int) -> str:
    return f"{name}{_COPY}{index}" if index else name


def _variable_name(name: str) -> str:
    stem, mark, index = name.rpartition(_COPY)
    return stem if mark and index.isdecimal() else name


def _saved_copies(name: str, arrays: Mapping[str, Array]) -> list[str]:
    names = [name]
    while _copy_name(name, len(names)) in arrays:
        names.append(_copy_name(name, len(names)))
    return names


def _assign(name: str, variable: Variable, arrays: Mapping[str, Array]) -> None:
    copies = _copies(variable.value)
    values = [arrays[each].value() for each in _saved_copies(name, arrays)]
    if len(values) != len(copies):  # one value for all devices, or a new number of devices
        if _role(variable) is Role.SUM:
            values = [sum(values[1:], values[0])] + [np.zeros_like(values[0])] * (len(copies) - 1)
        else:
            values = values[:1] * len(copies)
    for copy, value in zip(copies, values, strict=True):
        private.assign(copy, value)


def _describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _misfits(found: Contents, arrays: Mapping[str, Array]) -> Iterator[str]:
    for name, variable in found.variables.items():
        value = _copies(variable.value)[0]
        dtype = OBJECT if value.dtype == tf.string else value.dtype.name
        live = f"{dtype}{value.shape.as_list() if value.shape.rank is not None else '[...]'}"
        if name not in arrays:
            yield f"{name}: {live} in state, not in the checkpoint"
        elif arrays[name].dtype != dtype or not value.shape.is_compatible_with(arrays[name].shape):
            yield f"{name}: {live} in state, {_describe(arrays[name])} in the checkpoint"
    for name in found.objects:
        if name not in arrays or arrays[name].dtype != OBJECT:
            yield f"{name}: an object in state, not in the checkpoint"


def _does_not_fit(step: int | None, problems: list[str]) -> str:
    which = "The checkpoint" if step is None else f"The checkpoint of step {step}"
    return (
        f"{which} does not fit state:{listing(sorted(problems), 50)}\nResume with the model that "
        "saved it, or use a new run directory. resilient.load() gives the arrays by name."
    )
