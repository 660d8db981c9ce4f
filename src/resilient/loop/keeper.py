"""Keeps a loop's state in its run directory."""

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from resilient import hooks
from resilient.errors import RefusedError
from resilient.log import listing, log
from resilient.loop import restoring
from resilient.loop.engine import Engine
from resilient.loop.history import History
from resilient.loop.holding import Holder
from resilient.loop.rescue import Rescue
from resilient.loop.writer import Writer
from resilient.protocol.cadence import save_interval
from resilient.runtime.state import State
from resilient.runtime.strays import strays
from resilient.store import journal, write
from resilient.store.arrays import Role, Snapshot
from resilient.store.attempt import Attempt, unwritable
from resilient.store.journal import Journal
from resilient.store.manifest import Manifest
from resilient.store.objects import PATIENCE_SECONDS, Objects
from resilient.store.run import DRAFT

Position = dict[str, Any]

_RETRY_SECONDS = 1.0  # from a save that an outage has ended to the next


class RunKeeper:
    def __init__(
        self,
        engine: Engine,
        directory: Objects,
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
        self._directory = directory.with_patience(self._patience)
        self._starting = True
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
        self._writer: Writer  # from `open` on
        self._holder = Holder(engine.coordinator, engine.options.rescue, engine.group.rank == 0)
        self._history = History()
        self._opened = time.monotonic()

    @property
    def busy(self) -> bool:
        return self._writer.busy

    def open(self) -> Journal:
        hooks.observer.opened(self._directory.location)
        self._state = State(self._entries)
        self._state.snapshot(0)  # What can't be saved should fail now, not at the first notice.
        try:
            self._take_directory()
        except RefusedError as error:
            raise unwritable(self._directory, error) from None
        assert self._attempt
        self._writer = Writer(self._engine, self._attempt, self._history.save_seconds)
        return Journal(self._directory, self._attempt.number, self._engine.group.rank)

    def _patience(self) -> float:
        """At the start nothing is at stake yet, and a wrong address should be reported soon."""
        seconds = self._engine.storage_patience()
        return min(seconds, PATIENCE_SECONDS) if self._starting else seconds

    def _take_directory(self) -> None:
        group = self._engine.group
        if group.rank == 0:
            self._history = History.of(journal.read(self._directory))
            self._attempt = Attempt.begin(self._directory, self._history.last_attempt)
        mine = self._attempt and [self._attempt.number, self._attempt.token, self._history]
        number, token, history = group.exchange("main", mine, lambda values: values[0])
        self._history = History(*history)
        if self._history.save_seconds:
            self._engine.expect_saves_of(self._history.save_seconds)
        if group.rank:
            self._attempt = Attempt(self._directory, number, token)
            self._attempt.join(group.rank)

    def restore(self) -> None:
        assert self._state
        start = time.monotonic()
        found = restoring.newest_usable(self._engine.group, self._directory)
        self._starting = False
        self._prepare(found.snapshot.notes["position"] if found else None)
        step = found.snapshot.step if found else 0
        if step < self._history.last_saved:
            log.warning(
                "The journal says that step %d was saved, but that checkpoint is gone or damaged. "
                "The run goes back to step %d.",
                self._history.last_saved,
                step,
            )
        if found is None:
            return
        checkpoint, manifest, snapshot = found
        self._writer.drifting = manifest.drifting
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
        spare = manifest.kind == "rescue" and self._engine.options.keep == 1 and not streams
        if spare and self._engine.group.rank == 0 and DRAFT not in checkpoint.files:
            self._writer.prune(checkpoint, 1)  # The rescue has proved whole, so its spare may go.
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
                self._engine.alarm.spawn("warm-up", write.orbax)
            if not self._engine.options.rescue:
                self._light_snapshot()  # The first step makes variables that we may have to refuse.
        if step > before:
            self._fresh = self._holder.after_step(self._light_snapshot, saving=self.busy)
        if self._engine.group.rank == 0 and self._save_is_due():
            self._engine.request_save()
        # An early save shows that saving works, what it costs, and what differs between workers.
        return after_first and self._save_early

    def _save_is_due(self) -> bool:
        now, history, writer = time.monotonic(), self._history, self._writer
        interval = self._engine.options.save_every_seconds or save_interval(
            writer.seconds, history.seconds + now - self._opened, history.losses
        )
        due = now > writer.ended + (_RETRY_SECONDS if writer.owed else interval)
        return due and not self.busy and self.step > self._first_step

    def save(self, kind: str) -> None:
        """Begins to save this boundary, unless it is saved already.

        A periodic save is put off while the storage holds up the one before.
        """
        begun = self._saved == (self.step, self._position())
        held_up = not begun and not self.keep_pace()
        if kind == "periodic" and (begun or held_up):
            if held_up:
                self._writer.owed = True
            return
        self.wait()
        if (begun and not self._writer.outage) or self._storage_has_had_its_time():
            return
        start = time.monotonic()
        self._engine.began_save()
        snapshot = self._fresh
        if snapshot is None or snapshot.common:  # A light one lacks the streams' iterators.
            snapshot = self._holder.take(self._snapshot)
        self._saved = self.step, snapshot.notes["position"]
        self._writer.begin(snapshot, kind, start)

    def _storage_has_had_its_time(self) -> bool:
        return self._engine.out_of_time and bool(self._writer.outage)

    def keep_pace(self) -> bool:
        return self._writer.keep_pace()

    def wait(self) -> None:
        self._writer.wait()

    def await_durable(self) -> None:
        self.wait()
        if self._writer.outage:
            raise self._writer.outage

    def pin(self) -> None:
        """Until `unpin`, boundaries stand for the state as it is now."""
        self._pinned = self._snapshot()

    def unpin(self) -> None:
        self._pinned = None

    def rescue(self) -> None:
        engine, held, attempt = self._engine, self._holder.held, self._attempt
        if attempt is None or held is None or self._storage_has_had_its_time():
            return
        start, group = time.monotonic(), engine.group
        rescue = Rescue(attempt, held, self._writer.drifting, group.rank, group.size)
        if rescued := rescue.run(group.limit):
            engine.journal.writes, manifest = True, rescued.manifest
            # The names of statistics, as against values that training goes on from.
            arrays = held.arrays
            lost = {each["name"] for each in manifest.approximate} & arrays.keys()
            names = sorted(name for name in lost if arrays[name].role in (Role.MIRRORED, Role.SUM))
            seconds = time.monotonic() - start
            engine.saved(manifest.step, "rescue", seconds, bytes=manifest.size, stand_ins=names)
            _warn_of_stand_ins(manifest)
            # A rescue holds no stream iterators, so keep the older checkpoint that does. And a
            # mounted bucket may let two survivors write at once, so a spare is always kept.
            keep = sys.maxsize if held.common else max(engine.options.keep, 2)
            self._writer.prune(rescued.checkpoint, keep)

    def release(self, seconds: float, *, lost: bool) -> None:
        # After a loss the leader may be unable to.
        if self._attempt and (lost or self._engine.group.rank == 0):
            self._attempt.lease.release(seconds)

    def close(self) -> None:
        if self._state:
            self._state.close(trained=self.step > self._first_step)

    def _light_snapshot(self) -> Snapshot:
        return self._snapshot(light=True)

    def _snapshot(self, *, light: bool = False) -> Snapshot:
        assert self._state
        snapshot = self._pinned or self._state.snapshot(self.step, light=light)
        notes = snapshot.notes | {"position": self._position()}
        return dataclasses.replace(snapshot, step=self.step, notes=notes)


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
