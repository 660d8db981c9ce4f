"""Where the earlier fits of this process have left their input.

A shuffle counts its passes, so what a fit reads depends on all that was read before it.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from resilient.keras.distribute.internals import FitCall
from resilient.runtime import datasets
from resilient.runtime.feed import Input

_HAS_STATE = re.compile(r"Shuffle|Random|PyFunc|Generator|Variable")

_unread: list[tuple[list[Any], Iterator[object]]] = []  # the stages, and the reading of them


def is_arrays(source: Any) -> bool:
    return all(column is None or hasattr(column, "shape") for column in tf.nest.flatten(source))


def _with_state(source: Any) -> list[Any]:
    """The parts of an input that reading changes, and that no checkpoint holds."""
    if not isinstance(source, tf.data.Dataset):
        return [] if isinstance(source, Input) or is_arrays(source) else [source]
    stages = datasets.stages(source)
    return [each for each in stages if any(map(_HAS_STATE.search, datasets.parts(each)))]


def skipped(fit: FitCall, epochs: int, calls: int | None) -> None:
    """A fit has found itself finished. Its input is read only if a later fit shares it."""
    for source, reading in [
        (fit.input, fit.read_input(epochs, calls)),
        (fit.validation_input, fit.read_validation_input(epochs)),
    ]:
        if stages := _with_state(source):
            _unread.append((stages, reading))


def catch_up(fit: FitCall) -> Iterator[object]:
    """Reads what the skipped fits would have read of this one's input. Yields at each batch."""
    mine = {
        id(each) for source in (fit.input, fit.validation_input) for each in _with_state(source)
    }
    due = [entry for entry in _unread if mine.intersection(map(id, entry[0]))]
    _unread[:] = [entry for entry in _unread if not any(entry is each for each in due)]
    return itertools.chain.from_iterable(reading for _, reading in due)


@dataclass
class Bookmark:
    """For a notebook, whose dataset lives on: a fit's place in it, for the next to go on from."""

    dataset: Any
    followed: bool = False
    step: int | None = None  # the steps done, while the dataset is at just that place
    rewind: Callable[[FitCall], None] | None = None  # to the start of the epoch under way
    iterators: list[Any] = field(default_factory=list)  # those made in that epoch

    def follow(self, fit: FitCall, earlier: "Bookmark | None") -> None:
        ready = list(earlier.iterators) if earlier else []
        if earlier and earlier.rewind:
            earlier.rewind(fit)

        def make(source: Any) -> Any:
            self.iterators.append(ready.pop(0) if ready else iter(source))
            return self.iterators[-1]

        self.followed = True
        fit.make_iterators_with(make)
        self.epoch_begins(fit)

    def epoch_begins(self, fit: FitCall) -> None:
        if self.followed:
            self.rewind, self.iterators = fit.epoch_start(), []
