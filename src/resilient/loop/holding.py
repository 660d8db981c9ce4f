"""The copy of the state that a rescue would write, and when to refresh it."""

import ctypes
import time
from collections import deque
from collections.abc import Callable

from resilient.loop.coordinator import Coordinator
from resilient.protocol.cadence import hold_interval
from resilient.store.arrays import Snapshot

_REVIEW_SECONDS = 0.25
# glibc keeps the memory of a dropped copy, and seldom gives it to the next one, whose buffers must
# be aligned. Unless that memory goes back to the system, one copy costs as much as three.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
_WORTH_TRIMMING = 32 << 20


class Holder:
    """All workers refresh at the same steps, so that survivors' copies fit together."""

    def __init__(self, coordinator: Coordinator, mode: bool | str, leader: bool) -> None:
        self.held: Snapshot | None = None
        self._coordinator = coordinator
        self._enabled, self._forced = bool(mode), mode == "every_step"
        self._decides = leader and mode is True
        self._passes = 0
        self._costs: deque[float] = deque(maxlen=5)
        self._reviewed = 0, 0.0  # passes, time

    def after_step(self, snapshot: Callable[[], Snapshot], *, saving: bool) -> Snapshot | None:
        """Gives the new copy, if one was due."""
        self._passes += 1
        # A save under way has the held copy, and a fresher one would be a second.
        due = self._forced or (self._passes % self._coordinator.hold_every == 0 and not saving)
        taken = self.take(snapshot) if due and self._enabled else None
        if self._decides:
            self._review()
        return taken

    def take(self, snapshot: Callable[[], Snapshot]) -> Snapshot:
        start = time.thread_time()
        taken = snapshot()
        if self._enabled:
            self.held = taken
        if taken.size >= _WORTH_TRIMMING and not self._forced:  # It would slow every step.
            _trim(0)
        self._costs.append(time.thread_time() - start)
        return taken

    def _review(self) -> None:
        now, (passes, then) = time.monotonic(), self._reviewed
        # The second step's time includes the run's first save, so the third is looked at too.
        if passes > 2 and now < then + _REVIEW_SECONDS:
            return
        self._reviewed = self._passes, now
        if passes and self.held:
            step_seconds = (now - then) / (self._passes - passes)
            current = self._coordinator.hold_every
            every = hold_interval(min(self._costs), self.held.size, step_seconds, current)
            self._coordinator.propose_hold_every(every)
