"""Runs one save at a time in the background, and keeps count of what an outage has cost."""

import threading
import time
from typing import Any

from resilient.errors import OutageError, PeerLostError, RefusedError
from resilient.log import listing, log
from resilient.loop import saving
from resilient.loop.engine import Engine
from resilient.loop.group import Abandoned
from resilient.store.arrays import Snapshot
from resilient.store.attempt import Attempt
from resilient.store.run import Checkpoint

_PRUNE_SECONDS = 5.0  # for each call. What is left goes after the next save.
_VOTE_SECONDS = 0.25


class Writer:
    def __init__(self, engine: Engine, attempt: Attempt, seconds: float) -> None:
        self.drifting: set[str] = set()  # what differed between workers when last compared
        self.seconds = seconds  # what the newest save took, less any outage
        self.ended = time.monotonic()  # when it ended
        self.outage: OutageError | None = None  # what ended it, if it failed
        self.owed = False  # whether to save again soon, because of an outage
        self._engine = engine
        self._attempt = attempt
        self._thread: threading.Thread | None = None

    @property
    def busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def begin(self, snapshot: Snapshot, kind: str, start: float) -> None:
        """The save counts from `start`, which was before the snapshot."""
        was_owed, self.owed, self.outage = self.owed, False, None
        self._thread = self._engine.alarm.spawn("save", self._save, snapshot, kind, start, was_owed)

    def wait(self) -> None:
        self._engine.join(self._thread)
        if self._engine.alarm.failure:
            raise Abandoned

    def keep_pace(self) -> bool:
        """Waits, with all workers, for the save under way. False if the storage holds it up."""
        group = self._engine.group
        limit = time.monotonic() + group.limit
        while time.monotonic() < limit:
            if self._thread:
                self._thread.join(_VOTE_SECONDS)
            mine = [self.busy, self._attempt.objects.in_trouble]
            busy, trouble = group.exchange("pace", mine, _on_any_worker)
            if self._engine.alarm.failure:
                raise Abandoned
            if trouble or not busy:
                return not busy
        raise PeerLostError(f"a save did not end within {group.limit:g} s")

    def prune(self, newest: Checkpoint, keep: int) -> None:
        try:
            self._attempt.prune(newest, keep, _PRUNE_SECONDS)
        except (OutageError, RefusedError) as error:
            log.warning("Could not remove an old checkpoint: %s", error)

    def _save(self, snapshot: Snapshot, kind: str, start: float, was_owed: bool) -> None:
        engine, attempt = self._engine, self._attempt
        trouble_before = attempt.objects.seconds_in_trouble
        try:
            own, committed = saving.save(engine.group, attempt, snapshot, kind, self.drifting)
        except OutageError as error:
            log.warning("Step %d was not saved. %s.", snapshot.step, error)
            self.outage, self.owed, self.ended = error, True, time.monotonic()
            return
        if diverged := sorted(snapshot.trainable.intersection(own)):
            log.warning(
                "THE WORKERS HAVE DIVERGED: these trainable variables differ between them at step "
                "%d, so their gradients aren't being synchronized. Make the model in the "
                "strategy's scope, and sum them with all_reduce or an optimizer that does. If a "
                "variable is meant to differ, give it trainable=False.%s",
                snapshot.step,
                listing(diverged),
            )
        self.ended = time.monotonic()
        seconds = self.ended - start
        outage = min(attempt.objects.seconds_in_trouble - trouble_before, seconds)
        # What an outage held up is old by now. Only one save makes up for it, or storage that is
        # always slow would be written to without a pause.
        if outage and not was_owed:
            self.owed = True
        self.seconds = seconds - outage
        engine.saved(snapshot.step, kind, seconds, outage=outage, bytes=snapshot.size)
        if committed:
            self.prune(committed, engine.options.keep)


def _on_any_worker(answers: list[Any]) -> list[bool]:
    return [any(column) for column in zip(*answers, strict=True)]
