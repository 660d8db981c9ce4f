"""Python's iterators, NumPy's generators and datasets that a script keeps in its own variables."""

import gc
import itertools
import operator
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from resilient import inexact, seeding
from resilient.inexact import Reason
from resilient.runtime import datasets
from resilient.store.arrays import pack

_SEQUENCE_ITERATORS = type(iter([0])), type(iter((0,))), type(iter(np.zeros(0)))
_WRAPPERS = zip, map, enumerate, itertools.cycle, itertools.chain, itertools.islice


class Loose:
    """Notes where each stands before a step, to name those that the step has moved on."""

    def __init__(self, script: FrameType, step: int | None) -> None:
        """A generator that was given `step` is taken to begin at the right place."""
        variables = {**script.f_globals, **script.f_locals}
        self.reshuffling = [name for name, item in variables.items() if datasets.reshuffles(item)]
        self._items = {
            name: item
            for name, item in variables.items()
            if _mark(item) and not (step is not None and step in _integers(item))
        }
        self._marks = {name: _mark(item) for name, item in self._items.items()}
        self._numpy = seeding.states()["numpy"]
        self._numpy_mark = _mark(np.random.mtrand._rand)

    def judge(self, saved: list[bytes], *, streams: bool) -> None:
        """A stream's generator may use NumPy's functions, since a resume runs it again."""
        moved = {n: item for n, item in self._items.items() if _mark(item) != self._marks[n]}
        shared = np.random.mtrand._rand  # behind the functions of np.random
        drawn = _mark(shared) != self._numpy_mark and not streams
        if drawn and seeding.follows(seeding.states()["numpy"], self._numpy):  # and not seeded anew
            moved["np.random"] = shared
        generators = {name: item for name, item in moved.items() if _bits(item)}
        if lost := [n for n, item in generators.items() if not _is_saved(_bits(item), saved)]:
            inexact.report(
                Reason.RANDOMNESS,
                f"THIS RUN IS NOT EXACT: it draws random numbers from {', '.join(sorted(lost))}, "
                "which no checkpoint holds, so they don't resume after a restart. Draw from a "
                "np.random.Generator in state.",
            )
        if iterators := sorted(moved.keys() - generators.keys()):
            report_unsaved_input(iterators)


def report_unsaved_input(names: list[str]) -> None:
    inexact.report(
        Reason.UNSAVED_INPUT,
        "THIS RUN IS NOT EXACT: it draws from an input that is not in state, and so starts again "
        f"from its first batch after every restart: {', '.join(names)}. Use an input from "
        "resilient.data, and add it to state.",
    )


def _bits(item: Any) -> Any:
    if type(item) is np.random.RandomState:
        return item._bit_generator
    if type(item) is np.random.Generator:
        return item.bit_generator
    return item if issubclass(type(item), np.random.BitGenerator) else None


def _is_saved(bits: Any, saved: list[bytes]) -> bool:
    """Also where an object of the script's passes the generator's state on."""
    core = max(map(pack, bits.state["state"].values()), key=len)
    return any(core in each for each in saved)


def _mark(item: Any) -> tuple[Any, ...]:
    """Changes when `item` is drawn from. It is empty for whatever isn't watched."""
    if bits := _bits(item):
        return (pack(bits.state),)
    if type(item) in _SEQUENCE_ITERATORS:
        return (operator.length_hint(item),)
    if type(item) is GeneratorType and item.gi_frame and not item.gi_running:
        frame = item.gi_frame  # One that runs is the loop itself.
        if not frame.f_code.co_filename.startswith(sys.prefix):
            return frame.f_lasti, *map(id, frame.f_locals.values())
    return tuple(mark for inner in _wrapped(item) for mark in _mark(inner))


def _wrapped(item: Any) -> Iterator[Any]:
    for inner in gc.get_referents(item) if type(item) in _WRAPPERS else ():
        yield from inner if type(inner) is tuple else [inner]


def _integers(item: Any) -> list[int]:
    frame = item.gi_frame if type(item) is GeneratorType else None
    return [value for value in frame.f_locals.values() if type(value) is int] if frame else []
