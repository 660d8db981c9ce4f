"""Keeps a loop's state in its run directory."""

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from resilient import hooks, journal
from resilient.journal import Journal
from resilient.log import listing, log
from resilient.loop import restoring, saving
from resilient.loop.engine import Engine
from resilient.loop.group import Abandoned
from resilient.loop.history import History
from resilient.loop.holding import Holder
from resilient.loop.rescue import Rescue
from resilient.protocol.cadence import save_interval
from resilient.runtime.state import State
from resilient.runtime.strays import strays
from resilient.store import directory as run_directory
from resilient.store.arrays import Role, Snapshot
from resilient.store.attempt import Attempt
from resilient.store.manifest import Manifest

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
        self.approximate = False  # whether what was restored had stand-ins for lost values
        self._engine = engine
        self._directory = directory
        self._entries = entries
        self._position = position
        self._prepare = prepare
        self._pinned: Snapshot | None = None
        self._fresh: Snapshot | None = None  # the held copy, if it was taken at this boundary
        self._state: State | None = None
        self._attempt: Attempt | None = None
        self._first_step = 0
        self._save_early = True
        self._saved: tuple[int, Position] | None = None  # the newest save, finished or not
        self._writer: threading.Thread | None = None
        self._holder = Holder(engine.coordinator, engine.options.rescue, engine.group.rank == 0)
        self._drifting: set[str] = set()  # what differed between workers when last compared
        self._history = History()
        self._opened = self._last_save = time.monotonic()

    @property
    def busy(self) -> bool:
        return bool(self._writer and self._writer.is_alive())

    def open(self) -> Journal:
        hooks.observer.opened(self._directory)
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
        found = restoring.newest_usable(self._engine.group, self._directory)
        self._prepare(found[0].notes["position"] if found else None)
        step = found[0].step if found else 0
        if step < self._history.last_saved:
            log.warning(
                "The journal says that step %d was saved, but that checkpoint is gone or damaged. "
                "The run goes back to step %d.",
                self._history.last_saved,
                step,
            )
        if found is None:
            return
        snapshot, manifest = found
        self._drifting = manifest.drifting
        self.approximate = bool(manifest.approximate)
        _warn_of_stand_ins(manifest)
        # A rescue saves only a stream's position. Its last saved iterator shortens the way there.
        streams = self._state.streams() if manifest.kind == "rescue" else []
        self._save_early = bool(streams) or manifest.workers != self._engine.group.size
        self._state.restore(
            snapshot, restoring.head_start(self._engine.group, self._directory, streams)
        )
        self.step = self._first_step = snapshot.step
        self.restored = snapshot.notes["position"]
        self._saved = snapshot.step, snapshot.notes["position"]
        seconds = round(time.monotonic() - start, 3)
        log.info("Resumed from step %d (read in %.2f s).", self.step, seconds)
        self._engine.journal.record("restore", step=self.step, seconds=seconds)
        del found, snapshot
        for _ in self._state.catch_up():
            self._engine.pause()

    def at_boundary(self, step: int, *, last: bool) -> bool:
        before, self.step, self._fresh = self.step, step, None
        if hooks.observer.traces:
            hooks.observer.see(self._light_snapshot(), strays, last=last)
        after_first = before == self._first_step < step
        if after_first and self._state:
            self._state.warn_of_unsaved_input()
            if not self._save_early:
                self._engine.alarm.spawn("warm-up", lambda: saving.parts().warm_up())
            if not self._engine.options.rescue:
                self._light_snapshot()  # The first step makes variables that we may have to refuse.
        if step > before:
            self._fresh = self._holder.after_step(self._light_snapshot, saving=self.busy)
        if self._engine.group.rank == 0 and self._save_is_due():
            self._engine.request_save()
        # An early save shows that saving works, what it costs, and what differs between workers.
        return after_first and self._save_early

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
        snapshot = self._fresh
        if snapshot is None or snapshot.common:  # A light one lacks the streams' iterators.
            snapshot = self._holder.take(self._snapshot)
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
        engine, held, attempt = self._engine, self._holder.held, self._attempt
        if attempt is None:
            return
        start, group = time.monotonic(), engine.group
        engine.journal.writes &= attempt.is_current
        rescue = held and Rescue(attempt, held, self._drifting, group.rank, group.size)
        if rescue and (manifest := rescue.run(group.limit)):
            engine.journal.writes = True
            # The names of statistics, as against values that training goes on from.
            arrays = held.arrays if held else {}
            lost = {each["name"] for each in manifest.approximate} & arrays.keys()
            names = sorted(name for name in lost if arrays[name].role in (Role.MIRRORED, Role.SUM))
            seconds = time.monotonic() - start
            engine.saved(manifest.step, "rescue", seconds, bytes=manifest.size, stand_ins=names)
            _warn_of_stand_ins(manifest)
            if held and not held.common:  # or the checkpoint with their iterators might go
                self._prune()
        attempt.release()  # The leader may be unable to.

    def close(self) -> None:
        if self._state:
            self._state.close(trained=self.step > self._first_step)
        if self._attempt and self._engine.group.rank == 0:
            self._attempt.release()

    def _light_snapshot(self) -> Snapshot:
        return self._snapshot(light=True)

    def _snapshot(self, *, light: bool = False) -> Snapshot:
        assert self._state
        snapshot = self._pinned or self._state.snapshot(self.step, light=light)
        notes = snapshot.notes | {"position": self._position()}
        return dataclasses.replace(snapshot, step=self.step, notes=notes)

    def _write(self, snapshot: Snapshot, kind: str, start: float) -> None:
        assert self._attempt
        engine = self._engine
        own = saving.save(engine.group, self._attempt, snapshot, kind, self._drifting)
        if diverged := sorted(snapshot.trainable.intersection(own)):
            log.warning(
                "THE WORKERS HAVE DIVERGED: these trainable variables differ between them at step "
                "%d, so their gradients aren't being synchronized. Make the model in the "
                "strategy's scope, and sum them with all_reduce or an optimizer that does. If a "
                "variable is meant to differ, give it trainable=False.%s",
                snapshot.step,
                listing(diverged),
            )
        self._last_save = time.monotonic()
        self._history = self._history._replace(save_seconds=self._last_save - start)
        engine.saved(snapshot.step, kind, self._last_save - start, bytes=snapshot.size)
        if engine.group.rank == 0:
            self._prune()

    def _prune(self) -> None:
        try:
            run_directory.prune(self._directory, self._engine.options.keep)
        except OSError as error:
            log.warning("Could not remove an old checkpoint: %s", error)


def _warn_of_stand_ins(manifest: Manifest) -> None:
    if manifest.assumed:
        log.warning(
            "A lost worker's values of these are taken from a survivor. They were equal on all "
            "workers at the last save, but nothing keeps them so:%s",
            listing(manifest.assumed),
        )
    lines = ["{name} of worker {worker}, from {source}".format(**e) for e in manifest.approximate]
    if lines:
        log.warning(
            "These values of step %d were lost with their worker, and are approximate:%s",
            manifest.step,
            listing(lines, len(lines) if len(lines) < 200 else 20),
        )
