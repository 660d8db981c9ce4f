"""Runs the agreement and the countdown: their threads, their lock and their clock."""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from resilient import hooks
from resilient.errors import ConfigError
from resilient.log import log
from resilient.loop.alarm import Alarm
from resilient.loop.group import Abandoned, Group
from resilient.loop.options import Options
from resilient.notices import polling, signals, sources
from resilient.notices.notice import Notice
from resilient.protocol.agreement import Agreement, Order, Report, Task, decide
from resilient.protocol.countdown import Countdown
from resilient.store.journal import Journal

_TICK = 0.05
_SWALLOWED_SECONDS = 3.0  # TensorFlow looks at its own handler's flag once a second.


class Coordinator:
    def __init__(self, group: Group, alarm: Alarm, options: Options) -> None:
        self.journal = Journal()
        self.countdown = Countdown()
        self.hold_every = self._proposed_hold_every = 1
        self._agreement = Agreement()
        self._group = group
        self._alarm = alarm
        self._options = options
        self._changed = threading.Condition()
        self._opened = -1  # the last round that this worker opened
        self._news: Notice | None = None  # a notice that the others haven't heard of
        self._heeded = False  # whether any worker's notice has been through a round
        self._signalled = False

    def start(self, journal: Journal) -> None:
        self.journal = journal
        spawn = self._alarm.spawn
        spawn("rounds", self._answer_rounds)
        spawn("clock", self._keep_time)
        for source in sources.to_poll(self._options.notices, os.environ):
            if source.leader_only and self._group.rank:
                continue
            # Not the alarm's thread: closing shouldn't wait for the user's code or a server.
            args = source, self._hear, self._alarm.ended, self._near_seconds
            threading.Thread(target=polling.poll, args=args, daemon=True).start()
        if self._group.size > 1 and signals.is_watching():
            spawn("swallowed", self._recover_swallowed_sigterm)

    def want(self, task: Task) -> None:
        with self._changed:
            self._agreement.want(task)

    def propose_hold_every(self, steps: int) -> None:
        """On the leader, whose word goes to all with the next round."""
        self._proposed_hold_every = steps

    @property
    def noticed(self) -> bool:
        return self.countdown.deadline < math.inf or bool(signals.inbox)

    @property
    def signalled(self) -> bool:
        """Whether this process got a signal. Other notices end no subprocess."""
        with self._changed:
            self._take_signals()
            return self._signalled

    def next_task(self, *, must_save: bool = False) -> Task:
        """The next task at this boundary. `Task.NOTHING` means that the boundary is passed."""
        agreement = self._agreement
        while True:
            if self._alarm.ended.is_set():
                raise Abandoned
            with self._changed:
                self._take_signals()
                if must_save:
                    agreement.want(Task.SAVE)
                    if agreement.orders and agreement.orders[0].target > agreement.passed + 1:
                        raise ConfigError(
                            "This worker has finished its steps, but another has gone past that "
                            "point. All workers must take the same number of steps."
                        )
                task = agreement.advance()
                if task is not None:
                    return task
                if not self._should_open():
                    # No limit here: the round has one, and its failure ends this wait.
                    self._changed.wait(_TICK)
                    continue
            self._open_round()

    @contextlib.contextmanager
    def locked_countdown(self) -> Iterator[Countdown]:
        with self._changed:
            yield self.countdown

    @property
    def seconds_left(self) -> float:
        return self.countdown.deadline - time.monotonic()

    def wake(self) -> None:
        """Ends the idle wait for a round. Workers may be one round apart."""
        for number in (self._agreement.round, self._agreement.round + 1):
            self._group.put(f"round/{number}/open")

    def pass_on_notice(self) -> None:
        """Leaves a notice that this loop outlived to the next loop in the process."""
        if self.countdown.deadline < math.inf:
            left = max(self.seconds_left, 0.0)
            signals.inbox.append(Notice("an earlier loop", left, signalled=self._signalled))

    def _near_seconds(self) -> float:
        with self._changed:
            return max(polling.NEAR_SECONDS, 3 * self.countdown.save_seconds(time.monotonic()))

    def _take_signals(self) -> None:
        while signals.inbox:
            self._hear(signals.inbox.popleft())

    def _hear(self, notice: Notice) -> None:
        left = self._options.grace_period if notice.seconds_left is None else notice.seconds_left
        deadline = notice.received + left
        with self._changed:
            self._signalled |= notice.signalled
            # Sources repeat themselves, and their deadlines jitter.
            if deadline < self.countdown.deadline - 0.5:
                self._news = notice
                if not self._heeded:
                    self._agreement.want(Task.HEED_NOTICE)
            self.countdown.notice(notice.received, left)

    def _should_open(self) -> bool:
        agreement = self._agreement
        tuning = self._proposed_hold_every != self.hold_every and self._group.rank == 0
        wanted = agreement.needs_round or self._news is not None or tuning
        return wanted and not agreement.reported and self._opened < agreement.round

    def _open_round(self) -> None:
        with self._changed:
            if not self._should_open():
                return
            number = self._opened = self._agreement.round
        self._group.put(f"round/{number}/open")

    def _keep_time(self) -> None:
        while not self._alarm.ended.wait(_TICK):
            with self._changed:
                self._take_signals()
                if self.countdown.expires(time.monotonic()):
                    self._agreement.want(Task.HEED_NOTICE)
            self._open_round()

    def _answer_rounds(self) -> None:
        while not self._alarm.ended.is_set():
            self._group.await_idly(f"round/{self._agreement.round}/open")
            if self._alarm.ended.is_set():
                return
            hooks.observer.reached("agree")
            with self._changed:
                report = self._agreement.report()
                news, self._news = self._news, None
                asked = time.monotonic()
                # Seconds, not a time: clocks differ between hosts.
                # A deadline that has passed is one of no grace period, or as good as that.
                notice = news and [max(self.seconds_left, 0.0), self._group.rank, news.source]
            mine = [report.passed, report.task, notice, self._proposed_hold_every]
            target, task, notice, hold_every = self._group.exchange("round", mine, _decide_round)
            if notice:
                self._announce(*notice)
            with self._changed:
                self._agreement.accept(Order(target, Task(task)))
                self.hold_every = hold_every
                if notice:
                    self._heeded = True
                    self.countdown.notice(asked, notice[0])
                self._changed.notify_all()

    def _announce(self, seconds_left: float, rank: int, source: str) -> None:
        left = round(seconds_left, 2)
        grace = f"{left:.1f} s of grace left" if left else "no grace period"
        log.info("Notice received (%s on worker %d); %s.", source, rank, grace)
        self.journal.record("notice", source=source, worker=rank, seconds_left=left)

    def _recover_swallowed_sigterm(self) -> None:
        while time.monotonic() < _swallowed_until() and not self._alarm.ended.wait(0.1):
            if self._group.service.swallowed_sigterm(0.01):
                os.kill(os.getpid(), signal.SIGTERM)  # so that the user's handler runs too
                return


@functools.cache
def _swallowed_until() -> float:
    """Only a process's first loop takes over from TensorFlow's handler."""
    return time.monotonic() + _SWALLOWED_SECONDS


def _decide_round(reports: list[Any]) -> list[Any]:
    order = decide([Report(passed, Task(task)) for passed, task, *_ in reports])
    notice = min((notice for _, _, notice, _ in reports if notice), default=None)
    return [order.target, order.task, notice, reports[0][3]]
