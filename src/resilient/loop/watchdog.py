"""Notices when the training thread won't reach a boundary, or not in time."""

import contextlib
import math
import os
import resource
import time
from collections import deque

from resilient.errors import ConfigError, PeerLostError, StalledError
from resilient.loop.alarm import Alarm
from resilient.loop.coordinator import Coordinator
from resilient.loop.group import Group
from resilient.loop.options import Options

_TICK = 0.1


class Watchdog:
    def __init__(
        self, group: Group, alarm: Alarm, coordinator: Coordinator, options: Options
    ) -> None:
        self.steps_begun = 0
        self._group = group
        self._alarm = alarm
        self._coordinator = coordinator
        self._options = options
        self._away_since = math.inf
        self._in_step = False
        self._children: deque[int] = deque([_children_reaped()], maxlen=30)

    def at_boundary(self) -> None:
        self._away_since = math.inf

    def away(self, *, in_step: bool) -> None:
        """The user's code has the thread. Only a step has a time limit of its own."""
        self._away_since, self._in_step = time.monotonic(), in_step

    def watch(self) -> None:
        while not self._alarm.ended.wait(_TICK):
            now = time.monotonic()
            away = now - self._away_since
            limit = self._options.stall_timeout
            if self._in_step and limit and away > limit:
                raise StalledError(f"a step has taken over {limit:g} s (stall_timeout)")
            if not self._coordinator.noticed:
                self._children.append(_children_reaped())
            elif self._options.rescue:
                with self._coordinator.locked_countdown() as countdown:
                    if countdown.must_rescue(now, away, self._group.size):
                        raise PeerLostError("the deadline is near, and the step hasn't ended")

    def announce_finish(self) -> None:
        self._group.put("finished", [self._group.rank, self.steps_begun])

    def watch_for_finish(self) -> None:
        """A step that a finished worker never took would wait for it in a collective."""
        finished = self._group.await_idly("finished")
        while finished and not self._alarm.ended.wait(_TICK):
            if self.steps_begun > finished[1]:
                raise ConfigError(
                    f"Worker {finished[0]} has finished its steps, but worker {self._group.rank} "
                    "goes on. All workers must take the same number of steps."
                )

    def wake(self) -> None:
        self._group.put("finished")

    def a_child_has_ended(self) -> bool:
        """Whether a subprocess has, in the seconds before a notice or since."""
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return True
        return _children_reaped() != self._children[0]


def _children_reaped() -> int:
    """A number that grows whenever a subprocess is reaped."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
