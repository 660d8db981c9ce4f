"""How long training may go on after a notice. Times are seconds on one worker's own clock."""

import math
from collections import deque

# A process can't time its own exit, so this is an allowance: an interpreter that holds TensorFlow
# takes about 1 s.
EXIT_SECONDS = 2.0
# With no grace period we aren't told when the kill comes. Most schedulers allow 30 s.
_ASSUMED_GRACE = 20.0
_SAVE_MARGIN = 1.25
# How long a call of the storage may fail or hang:
_PATIENCE = 600.0
_LAST_PATIENCE = 1.0  # once it is time to exit
_GUESSED_LAST_PATIENCE = 10.0  # the same, where the kill may well come later than we assume


class Countdown:
    def __init__(self) -> None:
        self.deadline = math.inf
        self.expired = False
        self._killed_at = math.inf
        self._grace_is_known = False
        # Long enough to span the waits of workers that only meet every few steps.
        self._steps: deque[float] = deque(maxlen=64)
        self._saves: deque[float] = deque(maxlen=3)
        self._saving_since = math.inf

    def notice(self, now: float, seconds_left: float) -> None:
        """Takes a notice, where 0 means that no grace period is known. Only earlier ones count."""
        self.deadline = min(self.deadline, now + seconds_left)
        killed_at = now + (seconds_left or _ASSUMED_GRACE)
        if killed_at < self._killed_at:
            self._killed_at, self._grace_is_known = killed_at, bool(seconds_left)

    def until_killed(self, now: float) -> float:
        return self._killed_at - now

    def must_leave(self, now: float) -> bool:
        """Whether no time is left for storage that doesn't work."""
        return self.until_killed(now) <= EXIT_SECONDS + _LAST_PATIENCE / 2

    def storage_patience(self, now: float) -> float:
        """How long a call of the storage may fail or hang. Quick calls go on past the deadline."""
        if not self.must_leave(now):
            return _PATIENCE
        return _LAST_PATIENCE if self._grace_is_known else _GUESSED_LAST_PATIENCE

    def measured_step(self, seconds: float) -> None:
        self._steps.append(seconds)

    def began_save(self, now: float) -> None:
        self._saving_since = now

    def measured_save(self, seconds: float) -> None:
        self._saves.append(seconds)
        self._saving_since = math.inf

    def save_seconds(self, now: float) -> float:
        """What to allow for a save. One under way takes at least as long as it has so far."""
        return _SAVE_MARGIN * max(0.0, now - self._saving_since, *self._saves)

    def _spare(self, now: float) -> float:
        """The time until the last save must be called for."""
        # Two steps: the one under way, and one more that a faster worker may have begun.
        reserve = 2 * max(self._steps, default=0.0) + self.save_seconds(now) + EXIT_SECONDS
        return self.deadline - now - reserve

    def expires(self, now: float) -> bool:
        """True once: when the time for the last save has come."""
        if self.expired or self._spare(now) > 0:
            return False
        self.expired = True
        return True

    def can_train_on(self, now: float) -> bool:
        """Whether more time is left for training than the extra save will cost."""
        return not self.expired and self._spare(now) > self.save_seconds(now)

    def can_save_in_background(self, now: float) -> bool:
        """Whether a save begun now is known to end before the last one is due."""
        return bool(self._saves) and self.can_train_on(now)

    def must_rescue(self, now: float, in_step_for: float, workers: int) -> bool:
        """Whether to give up on the step under way, while one worker can still write everything."""
        left = self.until_killed(now) - EXIT_SECONDS
        step = max(self._steps, default=0.0)
        # A save under way may be held up by an outage, which a rescue would not get past either.
        save = _SAVE_MARGIN * max(self._saves) if self._saves else self.save_seconds(now)
        # A step of the usual length ends in time, as the reserve allows for it, unless the notice
        # came too late for that.
        hopeless = step - in_step_for > self.until_killed(now) - save
        overdue = in_step_for > max(2 * step, 0.5) or (hopeless and in_step_for > 0)
        return overdue and left < workers * save
