"""The epochs of a loop, as boundaries for the engine.

There is a boundary between two batches, and one between two epochs. There is none after an epoch's
last batch: the code that follows it may use what the inner loop left, such as the last loss, and
would fail in a start that had run no batch. So the last step is saved only after that code.
"""

import contextlib
import gc
import itertools
import time
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

import msgspec

from resilient import inexact
from resilient.breaks import Watch
from resilient.engine.checkpointer import RunCheckpointer
from resilient.epochs import watching
from resilient.epochs.origin import NAME, Moment, Origin, report
from resilient.epochs.passes import Pass, Reading, Replayer, SavedPass
from resilient.errors import ConfigError
from resilient.log import log
from resilient.protocol.messages import EpochEnd
from resilient.runtime import feed
from resilient.store.arrays import Array, Snapshot

_SLOW = 1.0  # Seconds of code after the batches, from which a fresh copy is held before it.
_COUNTERS = enumerate, zip, itertools.islice


class Place(msgspec.Struct):
    epoch: int = 0  # the number of epochs done
    batch: int = 0  # the number of batches done in the epoch under way
    reading: Reading = msgspec.field(default_factory=Reading)


class Epochs:
    """A `calls.Unit` that has steps inside it."""

    name = "epochs"
    timed = False

    def __init__(self, checkpointer: RunCheckpointer, saved: dict[str, Any]) -> None:
        self.step = checkpointer.step
        self._checkpointer, self._engine = checkpointer, checkpointer.engine
        self._place = msgspec.convert(saved.get(self.name, {}), Place)
        self._replayer = Replayer(self._engine, self._place.reading)
        self._saved = msgspec.to_builtins(self._place)  # as of the latest boundary
        self._goal = self._length = 0  # in epochs, and the batches of the latest
        self._slow = self._first = True  # `_first` until this attempt has begun a pass
        self._began: Moment | None = None  # while an epoch is under way
        self._watch: Watch | None = None  # of this epoch's call of `batches`
        self._pass: Pass | None = None
        self._restored: Snapshot | None = None  # while code before the batches runs again
        self._before_batches = self._in_step = self._resumed = self._step_was_read = False
        self._batches_ended = 0.0
        self._warned: set[str] = set()
        self._stop_watching: Callable[[], None] | None = None

    @property
    def done(self) -> int:
        return self._place.epoch

    def is_past(self, count: int) -> bool:
        return (self._place.epoch, self._place.batch) > (count, 0)

    def position(self) -> dict[str, Any]:
        return {self.name: self._saved}

    def aim_at(self, count: int) -> None:
        self._goal = count

    def tell_step(self) -> int:
        """The step as the script sees it. Code before the batches sees the epoch's first."""
        self._step_was_read = True
        return self.step - (self._place.batch if self._before_batches else 0)

    def begin(self) -> None:
        self._engine.end_step()  # The code before the batches may take as long as it likes.
        checkpointer, state = self._checkpointer, self._checkpointer.state
        self._watch, self._resumed, self._before_batches = None, bool(self._place.batch), True
        self._batches_ended = time.monotonic()
        if self._resumed:  # That code runs again, and must see what it saw the first time.
            self._restored = state.snapshot(self.step)
            state.set_small_part(checkpointer.epoch_start)
            self._watch_ops(watching.reads_of_weights(state.large_handles()))
        else:
            checkpointer.epoch_start = state.small_part()
        self._began = Moment()
        if checkpointer.first_step:
            checkpointer.first_step.begin_epoch()

    def batches(self, data: Any, watch: Watch) -> Generator[Any, None, None]:
        if not self._began:
            raise ConfigError("Call batches() inside `for epoch in loop.epochs(n):`.")
        if self._watch:
            raise ConfigError(
                "batches() was called twice in one epoch. Each of its batches is a training step, "
                "so go over validation data directly, and join training datasets into one."
            )
        if self._checkpointer.labelling.take_back():
            raise ConfigError(
                "save(metrics=...) came before batches(), so the metrics would be given to a later "
                "step. Call it after the epoch's batches."
            )
        origin, self._watch = Origin(data, self._began), watch
        return self._batches(origin, self._began)

    def _batches(self, origin: Origin, began: Moment) -> Generator[Any, None, None]:
        checkpointer, place = self._checkpointer, self._place
        if began is not self._began:
            raise ConfigError("These batches belong to an earlier epoch. Call batches() in each.")
        current = self._pass = self._begin_pass(origin)
        self._origin = origin
        more = current.has(1)
        if length := origin.length or self._length:
            checkpointer.aim_at(self.step - place.batch + length * (self._goal - place.epoch))
        timed = False  # The first step's time includes the code before it.
        while more:
            more = current.has(2)
            checkpointer.begin_step(self.step)
            self._in_step, self._step_was_read = True, False
            yield current.take()
            self._end_step()
            if more:
                # A script that breaks from each epoch is likely to do so at the same batch.
                hold = (not current.has(2) or place.batch + 1 == self._length) and self._slow
                self._saved = msgspec.to_builtins(place)
                self._engine.boundary(self.step, hold=hold, timed=timed)
                timed = True
        self._end_pass()

    def _begin_pass(self, origin: Origin) -> Pass:
        checkpointer = self._checkpointer
        state, first, self._first = checkpointer.state, self._first, False
        self._watch_ops(None)
        self._before_batches = False
        # A restart reads data again that the script keeps, so it may draw from anything.
        if is_kept := origin.lasting is not None:
            checkpointer.judge_start_of_epoch()
        if self._resumed:
            self.settle()
            self._warn_of_counters()
        checkpointer.resizable.judge_input(NAME, origin.data)
        owners = (each.owner for each in state.find().objects.values())
        if isinstance(origin.data, feed.Input) and any(each is origin.data for each in owners):
            checkpointer.judge_start_of_epoch()
            return SavedPass(origin.data)
        origin.report_what_cannot_repeat()
        before = _prints(state.small_part()) if first else None
        current = self._replayer.begin(origin, self._place.batch)
        if not is_kept:
            checkpointer.judge_start_of_epoch()
        if before is not None and (moved := before.items() - _prints(state.small_part()).items()):
            report(
                f"draws from {min(moved)[0]} in state, and runs ahead of the training. Take that "
                "generator out of state and make the dataset once, or use stateless random ops"
            )
        return current

    def settle(self) -> None:
        restored, self._restored = self._restored, None
        if restored:
            self._watch_ops(None)
            self._checkpointer.put_back(restored)

    def _warn_of_counters(self) -> None:
        counters = [each for each in gc.get_objects() if type(each) in _COUNTERS]
        for kind in {type(each) for each in counters if _is_drawing(each)}:
            log.warning(
                "This epoch goes on at its batch %d, but %s() around batches() counts from the "
                "start. If training depends on that count, use loop.step in its place.",
                self._place.batch,
                kind.__name__,
            )

    def _end_step(self) -> None:
        self._in_step = False
        self.step += 1
        self._place.batch += 1
        self._checkpointer.judge_first_step()

    def _end_pass(self) -> None:
        current, self._pass = self._pass, None
        if current:
            current.end()
            self._engine.end_step()  # So may the code after them.
            self._batches_ended = time.monotonic()
            self._watch_ops(watching.other_passes(self._origin, self._warned))
            del self._origin

    def leave_batches(self, watch: Watch) -> None:
        """The script has left the inner loop on purpose, so the step under way is done."""
        if self._in_step and watch is self._watch:
            with contextlib.suppress(Exception):  # Then the boundary will fail, and say why.
                self._end_step()
            self._engine.end_step()
            self._batches_ended = time.monotonic()

    def end(self) -> bool:
        self.settle()
        if self._in_step and self._watch and self._watch.nothing_could_catch():
            self.leave_batches(self._watch)
        if self._in_step:
            return False
        if self._pass and self._resumed and not self._step_was_read:
            inexact.report(
                inexact.Reason.OTHER_INPUT,
                "THIS RESUME MAY NOT BE EXACT: the script has left batches() early, in an epoch "
                "that began before the restart. If it counts batches for that, this epoch had too "
                "many. Use dataset.take(n), or go by loop.step.",
            )
        if not self._watch:
            self._save_without_steps()
        slow = time.monotonic() - self._batches_ended > _SLOW
        self._end_pass()
        self._before_batches, self._checkpointer.epoch_start = False, {}
        labelling = self._checkpointer.labelling
        # Workers wait for each other here, so that one worker's metrics belong to this step.
        ends = self._engine.share(EpochEnd(labelling.take_back(), slow))
        self._slow = any(each.slow for each in ends)
        labelling.give({name: v for each in reversed(ends) for name, v in each.metrics.items()})
        place = self._place
        self._length, place.batch, self._began = place.batch, 0, None
        place.epoch += 1
        self._saved = msgspec.to_builtins(place)
        return True

    def _save_without_steps(self) -> None:
        """Saves and rescues go by steps, so they would pass over whatever this epoch has done."""
        self._engine.request_save()
        if not (self.step or self._place.epoch):
            log.warning(
                "Epoch 0 has not called loop.batches(), so it has no steps, and can be saved only "
                "as a whole. Write its inner loop as `for batch in loop.batches(data)`."
            )

    def _watch_ops(self, stop: Callable[[], None] | None) -> None:
        """Ends the current watch from `watching`. `stop` ends the one that takes its place."""
        if self._stop_watching:
            self._stop_watching()
        self._stop_watching = stop

    def close(self) -> None:
        self._watch_ops(None)


def _prints(arrays: dict[str, Array]) -> dict[str, str]:
    return {name: array.checksum for name, array in arrays.items()}


def _is_drawing(wrapper: Any) -> bool:
    """Whether it wraps a generator that is running, as only those around `batches` are."""
    if type(wrapper) is GeneratorType:
        return wrapper.gi_running
    inner = gc.get_referents(wrapper) if type(wrapper) in (*_COUNTERS, map, tuple) else ()
    return any(map(_is_drawing, inner))
