"""The user's `state` as arrays, and back."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resilient import inexact
from resilient.errors import CheckpointError, ConfigError
from resilient.log import listing, log
from resilient.runtime import late, matching, private, strategy
from resilient.runtime.walk import Contents, Variable, walk
from resilient.store.arrays import Array, Role, Snapshot, pack

_SMALL_ELEMENTS = 8


class LiveState:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping) or not all(isinstance(k, str) for k in entries):
            raise ConfigError('state must be a dict with names as keys, such as {"model": model}.')
        self._entries = entries
        self._initial = self.find()
        self._models = late.describe_models(entries, self._initial)
        if not entries:
            raise ConfigError("state is empty, so nothing would be saved. Put the model in it.")
        strategies = (_strategy_of(v.value) for v in self._initial.variables.values())
        strategy.use(next(filter(None, strategies), None))
        self.replicas: int = strategy.current().num_replicas_in_sync
        self._hardware = strategy.hardware()
        # Restored values whose variables aren't made yet. Until then they are saved on as they are.
        self._waiting: dict[str, Array] = {}
        self._attachments: late.Attachments | None = None

    def find(self) -> Contents:
        return walk(self._entries)

    def snapshot(self, step: int, *, light: bool = False) -> Snapshot:
        """A `light` one has only the positions of streams, and not their iterators."""
        found = self.find()
        if missed := sorted(self._waiting.keys() & found.variables.keys()):
            raise CheckpointError(
                f"These variables were made in a way that kept us from restoring them:"
                f"{listing(missed)}\nMake them before the loop."
            )
        notes = late.describe(found, self._initial)
        notes["attached"] += self._waiting
        common = {n: Array.of_object(s.position()) for n, s in found.objects.items() if s.position}
        arrays = self._waiting | _read(found, leave_out=common if light else ())
        for name, each in found.adapted.items():
            arrays[name] = Array.of_object(each.get(), Role.MIRRORED)
        trainable = frozenset(
            n for n, v in found.variables.items() if v.value.trainable and not v.slot
        )
        slots = frozenset(name for name, variable in found.variables.items() if variable.slot)
        metrics = matching.metric_labels(found)
        notes = {
            "late": notes,
            "metrics": metrics,
            "models": self._models,
            "replicas": self.replicas,
            "hardware": self._hardware,
        }
        return Snapshot(step, arrays, notes, common, trainable, slots)

    def small_part(self) -> dict[str, Array]:
        """All but streams and large variables: counters, rates, generators and other objects."""
        found = self.find()
        small = Contents({name: v for name, v in found.variables.items() if _is_small(v)})
        small.objects.update({name: s for name, s in found.objects.items() if not s.position})
        return _read(small)

    def set_small_part(self, arrays: Mapping[str, Array]) -> None:
        found = self.find()
        misfits = matching.misfits(found, arrays)
        for name in (found.variables.keys() & arrays.keys()) - misfits.keys():
            _assign(name, found.variables[name], arrays)
        for name in (found.objects.keys() & arrays.keys()) - misfits.keys():
            found.objects[name].set(arrays[name].value())

    def large_handles(self) -> set[int]:
        """The ids of the tensors by which ops refer to variables outside the small part."""
        large = (v for v in self.find().variables.values() if not _is_small(v))
        return {id(handle) for variable in large for handle in private.handles(variable.value)}

    def judge_devices(self) -> None:
        on_gpu = any(_is_on_gpu(variable) for variable in self.find().variables.values())
        if on_gpu and not private.is_deterministic():
            inexact.report(
                inexact.Reason.GPU_OPS,
                "THIS RUN IS NOT EXACT: ops on a GPU may round differently each time, so no two "
                "runs need end with the same bits, interrupted or not. Call "
                "tf.config.experimental.enable_op_determinism() at the top of the script.",
            )

    def report_other_hardware(self, saved: str | None) -> None:
        if saved not in (None, self._hardware):
            inexact.report(
                inexact.Reason.OTHER_HARDWARE,
                f"THIS RESUME MAY NOT BE EXACT: the run goes from {saved} to {self._hardware}, "
                "which may round differently. For the same bits, keep to one kind of machine. If "
                "a GPU is missing, check its driver.",
            )

    def unmirrored(self) -> list[str]:
        """The names of what each worker keeps for itself."""
        found = self.find()
        variables = (name for name, each in found.variables.items() if _role(each) is Role.LOCAL)
        return [*variables, *(name for name, each in found.objects.items() if not each.mirrored)]

    def streams(self) -> list[str]:
        return [name for name, stateful in self.find().objects.items() if stateful.position]

    def restore(
        self,
        snapshot: Snapshot,
        head_start: Mapping[str, Array],
        *,
        may_change: Collection[str] = (),
        optional: Collection[str] = (),
        unbuilt: Collection[str] = (),
        remedy: str = matching.RESUME_REMEDY,
    ) -> Collection[str]:
        """Sets all of the state, or, if names or shapes differ, none of it.

        A stream is first set to its older state in `head_start`, and skips on from there. The
        optimizers in `unbuilt` are not built as they were before. Gives the paths that start
        afresh, which `matching.match` explains.
        """
        description = snapshot.notes["late"]
        optimizers = {n: v for n, v in description["optimizers"].items() if n not in unbuilt}
        with strategy.current().scope():
            late.build(self.find, description | {"optimizers": optimizers})
        found = self.find()
        match, problems = matching.match(
            found,
            snapshot.arrays,
            snapshot.notes.get("metrics"),
            late=description["attached"],
            may_change=may_change,
            optional=optional,
        )
        if problems:
            raise matching.does_not_fit(snapshot.step, problems, remedy)
        for path, misfits in match.changed.items():
            why = listing(misfits, 5)
            log.warning("%s doesn't fit the checkpoint, and starts afresh:%s", path, why)
        arrays = match.arrays
        for name in found.variables.keys() & arrays.keys():
            _assign(name, found.variables[name], arrays)
        _restore_adapted(found, arrays)
        for name, stateful in found.objects.items():
            if name in head_start and name in arrays:
                stateful.set(head_start[name].value())
            if name in arrays:
                stateful.set(arrays[name].value())
        attached = set(description["attached"]) - found.variables.keys()
        waiting = {name for name in arrays if matching.variable_name(name) in attached}
        self._waiting = {
            n: dataclasses.replace(arrays[n], data=arrays[n].data.copy()) for n in sorted(waiting)
        }
        if waiting and not self._attachments:
            self._attachments = late.Attachments(found, self._restore_attached)
        return match.changed

    def catch_up(self) -> Iterator[object]:
        """Finishes a restore. Yields now and then, equally often on all workers."""
        for stateful in self.find().objects.values():
            yield from stateful.catch_up()

    def _restore_attached(self, found: Contents) -> None:
        variables = {n: v for n, v in found.variables.items() if n in self._waiting}
        if problems := matching.misfits(Contents(variables), self._waiting):
            raise matching.does_not_fit(None, problems)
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


def _read(found: Contents, leave_out: Collection[str] = ()) -> dict[str, Array]:
    arrays = _read_variables(found.variables)
    for name, stateful in found.objects.items():
        if name in leave_out:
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
    return arrays


def _read_variables(variables: Mapping[str, Variable]) -> dict[str, Array]:
    """One device at a time. Equal copies, as of a frozen layer, then share their host memory."""
    names = []
    by_device = collections.defaultdict(list)
    for name, variable in variables.items():
        role = _role(variable)
        copies = private.copies(variable.value)
        # Updates keep a worker's copies of these equal. Others, like batch statistics, drift.
        if role is Role.TRAINABLE or (variable.slot and role is Role.MIRRORED):
            copies = copies[:1]
        for index, copy in enumerate(copies):
            names.append(_copy_name(name, index))
            by_device[index].append((name, role, copy))
    arrays: dict[str, Array] = {}
    for index, wanted in by_device.items():
        values = private.read([copy for *_, copy in wanted])
        for name, role, _ in reversed(wanted):
            array = Array.of(values.pop(), role)
            same = index and array.fingerprint == arrays[name].fingerprint
            arrays[_copy_name(name, index)] = arrays[name] if same else array
    return {name: arrays[name] for name in names}


def _is_small(variable: Variable) -> bool:
    shape = variable.value.shape
    return bool(shape.is_fully_defined() and shape.num_elements() <= _SMALL_ELEMENTS)


def _is_on_gpu(variable: Variable) -> bool:
    return "GPU:" in private.copies(variable.value)[0].device


def _strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    return getattr(variable, "distribute_strategy", None)


def _role(variable: Variable) -> Role:
    value = variable.value
    if value.synchronization is tf.VariableSynchronization.ON_READ:
        return Role.SUM if value.aggregation is tf.VariableAggregation.SUM else Role.MIRRORED
    if not _strategy_of(value):
        return Role.LOCAL
    return Role.TRAINABLE if value.trainable and not variable.slot else Role.MIRRORED


def _copy_name(name: str, index: int) -> str:
    return f"{name}{matching.COPY}{index}" if index else name


def _saved_copies(name: str, arrays: Mapping[str, Array]) -> list[str]:
    names = [name]
    while _copy_name(name, len(names)) in arrays:
        names.append(_copy_name(name, len(names)))
    return names


def _assign(name: str, variable: Variable, arrays: Mapping[str, Array]) -> None:
    copies = private.copies(variable.value)
    values = [arrays[each].value() for each in _saved_copies(name, arrays)]
    if len(values) != len(copies):  # one value for all devices, or a new number of devices
        if _role(variable) is Role.SUM:
            values = [sum(values[1:], values[0])] + [np.zeros_like(values[0])] * (len(copies) - 1)
        else:
            values = values[:1] * len(copies)
    for copy, value in zip(copies, values, strict=True):
        private.assign(copy, value)


def _restore_adapted(found: Contents, arrays: Mapping[str, Array]) -> None:
    changed = []
    for name, each in found.adapted.items():
        before = each.get()
        each.derive()  # Older checkpoints have only the variables.
        if name in arrays and pack(each.get()) != arrays[name].data.tobytes():
            each.set(arrays[name].value())
        if pack(each.get()) != pack(before):
            changed.append(found.label(name))
    if found.adapted:
        found.forget_traces()
    if changed:
        log.warning(
            "These layers were adapted differently in this start, and now have their saved "
            "statistics or vocabulary again. A tf.function or dataset that has called one already "
            "keeps this start's:%s",
            listing(changed),
        )
