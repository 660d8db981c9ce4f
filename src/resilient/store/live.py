"""How far a live run has come. The leader says so in each beat of its attempt's lease."""

import contextlib
import time
from collections import deque

import msgspec

from resilient.store.attempt import last_lease
from resilient.store.objects import Objects

_BEATS = 150  # The rate is taken over this many, which span five minutes.


class News(msgspec.Struct):
    time: float  # Unix time
    step: int
    step_time: float  # when that step ended
    steps_per_second: float | None
    goal: int | None

    @property
    def seconds_left(self) -> float | None:
        if self.goal is None or not self.steps_per_second:
            return None
        return max(self.goal - self.step, 0) / self.steps_per_second


class Speedometer:
    """The training thread tells it of steps, and the lease's thread asks it for news."""

    def __init__(self) -> None:
        self.goal: int | None = None
        self._latest = time.time(), 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=_BEATS)

    def reach(self, step: int, *, trained: bool) -> None:
        if trained or step != self._latest[1]:
            self._latest = time.time(), step
        if trained and not self._samples:  # The first step is mostly tracing, so it isn't timed.
            self._samples.append(self._latest)

    def news(self) -> bytes:
        ended, step = latest = self._latest
        rate = None
        if self._samples:
            if latest != self._samples[-1]:
                self._samples.append(latest)
            began, first = self._samples[0]
            rate = (step - first) / (ended - began) if ended > began else None
        return msgspec.json.encode(News(time.time(), step, ended, rate, self.goal))


def news(objects: Objects) -> News | None:
    """None unless the run is live, and has said something."""
    lease = last_lease(objects)
    for content in lease.latest_news() if lease and lease.looks_live() else ():
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=News)
    return None
