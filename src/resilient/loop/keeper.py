"""Keeps a loop's state in its run directory."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from resilient import journal
from resilient.journal import Journal
from resilient.log import log
from resilient.loop import restoring, saving
from resilient.loop.engine import Engine
from resilient.loop.group import Abandoned
from resilient.loop.history import History
from resilient.protocol.cadence import save_interval
from resilient.runtime.state import State
from resilient.store import directory as run_directory
from resilient.store.arrays import Snapshot
from resilient.store.attempt import Attempt

Position = dict[str, Any]


class RunKeeper:
    def __init__(
        self,
        engine: Engine,
        directory: Path,
        entries: Mapping[str, Any],
        position: Callable[[], Position],
        prepare: Callable[[Position | None], None] = lambda _: None,
    ) -> None:
        """`position` tells what the adapter needs, besides the step, to find its place again.

        `prepare` gets the saved position, if there is one, just before the state is restored.
        """
        self.step = 0
        self.restored: Position | None = None
        self._engine = engine
        self._directory = directory
        self._entries = entries
        self._position = position
        self._prepare = prepare
        self._pinned: Snapshot | None = None
        self._state: State | None = None
        self._attempt: Attempt | None = None
        self._first_step = 0
        self._saved: tuple[int, Position] | None = None  # the newest save, finished or not
        self._writer: threading.Thread | None = None
        self._history = History()
        self._opened = self._last_save = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self._writer and self._writer.is_alive())

    def open(self) -> Journal:
        group = self._engine.group
        self._state = State(self._entries)
        self._state.snapshot(0)  # What can't be saved should fail now, not at the first notice.
        if group.rank == 0:
            self._history = History.of(journal.read(self._directory))
            self._attempt = Attempt.begin(self._directory, self._history.last_attempt)
        mine = self._attempt and [self._attempt.number, self._attempt.token, self._history]
        number, token, history = group.exchange("main", mine, lambda values: values[0])
        self._history = History(*history)
        if self._history.save_seconds:
            self._engine.expect_saves_of(self._history.save_seconds)
        self._attempt = self._attempt or Attempt(self._directory, number, token)
        self._attempt.join(group.rank)
        return Journal(self._directory, number, leader=group.rank == 0)

    def restore(self) -> None:
        assert self._state
        start = time.monotonic()
        snapshot = restoring.newest_usable(self._engine.group, self._directory)
        self._prepare(snapshot.notes["position"] if snapshot else None)
        if snapshot is None:
            return
        self._state.restore(snapshot)
        self.step = self._first_step = snapshot.step
        self.restored = snapshot.notes["position"]
        self._saved = snapshot.step, snapshot.notes["position"]
        seconds = round(time.monotonic() - start, 3)
        log.info("Resumed from step %d (read in %.2f s).", self.step, seconds)
        self._engine.journal.record("restore", step=self.step, seconds=seconds)
        for _ in self._state.catch_up():
            self._engine.pause()

    def at_boundary(self, step: int) -> bool:
        after_first = self.step == self._first_step < step
        self.step = step
        if after_first and self._state:
            self._state.warn_of_unsaved_input()
            self._snapshot()  # The first step makes variables, which may be ones we can't restore.
        if self._engine.group.rank == 0 and self._save_is_due():
            self._engine.request_save()
        # An early save shows that saving works, what it costs, and what differs between workers.
        return after_first and self._first_step == 0

    def _save_is_due(self) -> bool:
        now, history = time.monotonic(), self._history
        interval = self._engine.options.save_every_seconds or save_interval(
            history.save_seconds, history.seconds + now - self._opened, history.losses
        )
        return now > self._last_save + interval and not self.busy and self.step > self._first_step

    def save(self, kind: str) -> None:
        """Begins to save this boundary, unless it is saved already."""
        if self._saved == (self.step, self._position()):
            return
        self.wait()
        start = time.monotonic()
        self._engine.began_save()
        snapshot = self._snapshot()
        self._saved = self.step, snapshot.notes["position"]
        self._writer = self._engine.alarm.spawn("save", self._write, snapshot, kind, start)

    def wait(self) -> None:
        """Returns once the newest save is durable."""
        self._engine.join(self._writer)
        if self._engine.alarm.failure:
            raise Abandoned

    def pin(self) -> None:
        """Until `unpin`, boundaries stand for the state as it is now."""
        self._pinned = self._snapshot()

    def unpin(self) -> None:
        self._pinned = None

    def rescue(self) -> None:
        pass

    def close(self) -> None:
        if self._state:
            self._state.close(trained=self.step > self._first_step)
        if self._attempt and self._engine.group.rank == 0:
            self._attempt.release()

    def _snapshot(self) -> Snapshot:
        assert self._state
        snapshot = self._pinned or self._state.snapshot(self.step)
        return Snapshot(self.step, snapshot.arrays, snapshot.notes | {"position": self._position()})

    def _write(self, snapshot: Snapshot, kind: str, start: float) -> None:
        assert self._attempt
        engine = self._engine
        saving.save(engine.group, self._attempt, snapshot, kind)
        self._last_save = time.monotonic()
        self._history = self._history._replace(save_seconds=self._last_save - start)
        engine.saved(snapshot.step, kind, self._last_save - start, bytes=snapshot.size)
        if engine.group.rank == 0:
            try:
                run_directory.prune(self._directory, engine.options.keep)
            except OSError as error:
                log.warning("Could not remove an old checkpoint: %s", error)
