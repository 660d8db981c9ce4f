"""Ending all workers, promptly and for the same reason, when one of them can't go on."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from resilient.errors import PeerLostError, ResilientError, StalledError
from resilient.loop.group import Abandoned, Group
from resilient.loop.stacks import Stacks

_HEALTH_INTERVAL = 0.5
_HEALTH_TIMEOUT = 8.0  # just inside TensorFlow's own limit on heartbeats
_MESSAGE_SECONDS = 1.0  # A write to a frozen leader never returns.
_FAREWELL_SECONDS = 5.0
_STACKS_SECONDS = 1.0  # for the news of a hung step to reach every worker
_LONGEST_MESSAGE = 8000


class Failure(NamedTuple):
    restart: bool  # False for an error that would come again
    rank: int  # who met it
    message: str
    stalled: bool = False


class Alarm:
    """Runs the loop's background threads, and spreads the first failure that any worker meets."""

    def __init__(self, group: Group, settle: Callable[[Failure], tuple[int, float]]) -> None:
        """`settle` does what is left to do after a failure, and gives the exit code and the
        seconds for which to wait for the training thread."""
        self.failure: Failure | None = None
        self.cause: BaseException | None = None
        self.stacks: Stacks | None = None  # from the moment of learning that a step hangs
        self.ended = group.abandoned  # set by a failure, or when the group disbands
        self._group = group
        self._settle = settle
        self._lock = threading.Lock()
        self._leaving = False
        self._suspicious = threading.Event()  # cuts short the wait between checks of health
        self._settled = threading.Event()
        self._unwinding = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self.spawn("alarm", self._listen)
        rank, size = self._group.rank, self._group.size
        # In a ring someone watches each worker. All watch the leader, since news goes through it.
        for peer in {(rank + 1) % size, 0} - {rank}:
            self.spawn("health", self._watch_health, peer)

    def spawn(self, name: str, target: Callable[..., object], *args: Any) -> threading.Thread:
        """Starts a thread whose errors end the run."""

        def run() -> None:
            try:
                target(*args)
            except Abandoned:
                pass
            except Exception as error:
                self.raise_for(error)

        thread = threading.Thread(target=run, name=f"resilient-{name}", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return thread

    def raise_for(self, error: BaseException) -> None:
        lost = isinstance(error, PeerLostError)
        named = "" if isinstance(error, ResilientError) else f"{type(error).__name__}: "
        message = f"{named}{error}"[:_LONGEST_MESSAGE]
        self._sound(
            Failure(lost, self._group.rank, message, isinstance(error, StalledError)), error
        )

    def _sound(self, failure: Failure, cause: BaseException | None = None) -> None:
        with self._lock:
            if self.ended.is_set():
                return
            if failure.restart and self._leaving:  # All is saved, and peers are free to go.
                self.ended.set()
                return
            self.stacks = Stacks() if failure.stalled else None
            self.failure, self.cause = failure, cause
            self.ended.set()
        threading.Thread(target=self._wind_down, name="resilient-wind-down", daemon=True).start()

    def _listen(self) -> None:
        if failure := self._group.await_idly("failure"):
            self._sound(Failure(*failure))

    def _watch_health(self, peer: int) -> None:
        while not self.ended.wait(0.02 if self._suspicious.wait(_HEALTH_INTERVAL) else 0):
            if not self._group.service.answers(peer, _HEALTH_TIMEOUT):
                raise PeerLostError(f"worker {peer} is dead or out of reach")

    def await_cause(self, seconds: float) -> None:
        """After a collective has failed: waits to learn why, from a peer or from its silence."""
        self._suspicious.set()
        self.ended.wait(seconds)

    def _wind_down(self) -> None:
        _briefly(self._publish, _MESSAGE_SECONDS / 2)
        assert self.failure
        if self.failure.stalled:
            # An abort also frees the peers' training threads, whose stacks then show nothing.
            time.sleep(_STACKS_SECONDS)
        code, patience = 1, 1.0
        try:
            self._group.service.abort_collectives(self.failure.message)
            code, patience = self._settle(self.failure)
        finally:
            self._settled.set()
            if not self._unwinding.wait(patience):
                # The training thread is stuck where no exception can reach it.
                for stream in (sys.stdout, sys.stderr):
                    _briefly(stream.flush)
                os._exit(code)

    def _publish(self) -> None:
        assert self.failure
        if not self._group.put("failure", self.failure) and self.failure.restart:
            # A lost peer may only be the echo of an error that came first.
            first = self._group.await_idly("failure")
            if first and not first[0]:
                self.failure, self.cause = Failure(*first), None

    def outcome(self) -> Failure:
        """On the training thread, after a failure: waits until it is settled."""
        self._unwinding.set()
        self._settled.wait(self._group.limit)
        assert self.failure
        return self.failure

    def leave(self, announce: Callable[[], None]) -> None:
        """Waits until all workers are done. From here on, only an error counts as a failure."""
        self._leaving = True
        with contextlib.suppress(Abandoned, PeerLostError):
            announce()
            self._group.exchange("main", None, lambda _: None)

    def disband(self, *wakers: Callable[[], object]) -> None:
        """Ends the threads: one that came back from TensorFlow at exit would abort the process."""
        with self._lock:
            self.ended.set()
        self._suspicious.set()
        _briefly(lambda: [self._group.put("failure"), *(wake() for wake in wakers)])
        limit = time.monotonic() + _MESSAGE_SECONDS
        for thread in self._threads:
            thread.join(max(limit - time.monotonic(), 0))
        # The store dies with the leader, so it stays until the others have read all they need.
        if not (self.failure and self.failure.restart):
            _briefly(self._farewell, _FAREWELL_SECONDS + _MESSAGE_SECONDS)

    def _farewell(self) -> None:
        group = self._group
        if group.rank:
            group.put(f"farewell/{group.rank}")
            return
        limit = time.monotonic() + _FAREWELL_SECONDS
        for rank in range(1, group.size):
            while not group.peek(f"farewell/{rank}", 0.1):
                if time.monotonic() > limit or not group.service.answers(rank, _MESSAGE_SECONDS):
                    break


def _briefly(action: Callable[[], object], seconds: float = _MESSAGE_SECONDS) -> None:
    """Tries something that a lost peer could make fail or hang."""

    def run() -> None:
        with contextlib.suppress(PeerLostError, OSError, ValueError):
            action()

    thread = threading.Thread(target=run, name="resilient-message", daemon=True)
    thread.start()
    thread.join(seconds)
