"""Keeps a loop's state in its run directory."""

import dataclasses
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
    ) -> None:
        """`position` tells what the adapter needs, besides the step, to find its place again."""
        self.step = 0
        self.restored: Position | None = None
        self._engine = engine
        self._directory = directory
        self._entries = entries
        self._position = position
        self._state: State | None = None
        self._attempt: Attempt | None = None
        self._first_step = 0
        self._saved: tuple[int, Position] | None = None  # the newest save, finished or not
        self._writer: threading.Thread | None = None

    def open(self) -> Journal:
        group = self._engine.group
        self._state = State(self._entries)
        self._state.snapshot(0)  # What can't be saved should fail now, not at the first notice.
        if group.rank == 0:
            past = journal.read(self._directory) if self._directory.is_dir() else []
            after = max((event["attempt"] for event in past), default=0)
            self._attempt = Attempt.begin(self._directory, after)
        mine = self._attempt and [self._attempt.number, self._attempt.token]
        number, token = group.exchange("main", mine, lambda values: values[0])
        self._attempt = self._attempt or Attempt(self._directory, number, token)
        self._attempt.join(group.rank)
        return Journal(self._directory, number, leader=group.rank == 0)

    def restore(self) -> None:
        assert self._state
        start = time.monotonic()
        snapshot = restoring.newest_usable(self._engine.group, self._directory)
        if snapshot is None:
            return
        self._state.restore(snapshot)
        self.step = self._first_step = snapshot.step
        self.restored = snapshot.notes["position"]
        self._saved = snapshot.step, snapshot.notes["position"]
        seconds = round(time.monotonic() - start, 3)
        log.info("Resumed from step %d (read in %.2f s).", self.step, seconds)
        self._engine.journal.record("restore", step=self.step, seconds=seconds)

    def at_boundary(self, step: int) -> None:
        self.step = step
        if step == self._first_step + 1:
            self._snapshot()  # The first step makes variables, which may be ones we can't restore.

    def save(self, kind: str) -> None:
        """Begins to save this boundary, unless it is saved already."""
        if self._saved == (self.step, self._position()):
            return
        self.wait()
        start = time.monotonic()
        snapshot = self._snapshot()
        self._saved = self.step, snapshot.notes["position"]
        self._writer = self._engine.alarm.spawn("save", self._write, snapshot, kind, start)

    def wait(self) -> None:
        """Returns once the newest save is durable."""
        self._engine.join(self._writer)
        if self._engine.alarm.failure:
            raise Abandoned

    def rescue(self) -> None:
        pass

    def close(self) -> None:
        if self._state:
            self._state.close(trained=self.step > self._first_step)
        if self._attempt and self._engine.group.rank == 0:
            self._attempt.release()

    def _snapshot(self) -> Snapshot:
        assert self._state
        snapshot = self._state.snapshot(self.step)
        return dataclasses.replace(snapshot, notes={**snapshot.notes, "position": self._position()})

    def _write(self, snapshot: Snapshot, kind: str, start: float) -> None:
        assert self._attempt
        engine = self._engine
        saving.save(engine.group, self._attempt, snapshot, kind)
        engine.saved(snapshot.step, kind, time.monotonic() - start, bytes=snapshot.size)
        if engine.group.rank == 0:
            try:
                run_directory.prune(self._directory, engine.options.keep)
            except OSError as error:
                log.warning("Could not remove an old checkpoint: %s", error)
