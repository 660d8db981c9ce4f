"""Tells an interruption, which a restart mends, from an error, which would come again."""

import concurrent.futures
import time

from resilient.errors import PeerLostError, ResilientError
from resilient.loop.alarm import Alarm
from resilient.loop.coordinator import Coordinator
from resilient.loop.watchdog import Watchdog
from resilient.runtime import private

_BROKEN_PIPES = EOFError, ConnectionError, concurrent.futures.BrokenExecutor
_SIGNAL_SECONDS = 1.0  # how much later than our subprocesses we may be signalled
_ECHO_SECONDS = 2.0  # how long a failed collective waits to learn why from the worker that knows


def diagnose(
    error: BaseException, rank: int, alarm: Alarm, coordinator: Coordinator, watchdog: Watchdog
) -> BaseException:
    """Gives a `PeerLostError` for an interruption, and otherwise `error`."""
    if private.comes_from_a_peer(error):
        alarm.await_cause(_ECHO_SECONDS)
    if private.is_connection_error(error):
        return PeerLostError(f"a collective failed: {error!s:.300}")
    if is_departure(error):
        return PeerLostError(f"worker {rank} left by {error!r}")
    if alarm.ended.is_set() or isinstance(error, ResilientError):
        return error
    # Schedulers signal every process of a job, and an input process may die of it first.
    if isinstance(error, _BROKEN_PIPES) or watchdog.a_child_has_ended():
        limit = time.monotonic() + _SIGNAL_SECONDS
        while not coordinator.signalled and time.monotonic() < limit:
            time.sleep(0.01)
        if coordinator.signalled:
            return PeerLostError(f"the notice also ended a subprocess ({error!r:.200})")
    return error


def is_departure(error: BaseException) -> bool:
    """Whether the user asked this process to end, as a handler of theirs may do on SIGTERM."""
    if isinstance(error, SystemExit):
        return not error.code or (isinstance(error.code, int) and error.code >= 128)
    return isinstance(error, KeyboardInterrupt)
