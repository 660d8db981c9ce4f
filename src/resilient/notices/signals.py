"""Signals as notices, heard even while the main thread is blocked in a collective."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable
from types import FrameType
from typing import Any

from resilient import hooks
from resilient.log import log
from resilient.notices.notice import Notice

# Signals belong to the process, so they wait here for whichever loop runs next.
inbox: deque[Notice] = deque()

_previous: dict[int, Any] = {}
_pipe: tuple[int, int] | None = None
_previous_wakeup: int | None = None


def watch(signals: Iterable[int] = (signal.SIGTERM,)) -> bool:
    """Starts to turn `signals` into notices, and tells whether it could.

    Call it again once TensorFlow has put its own handler in, which Python doesn't see.
    """
    global _pipe, _previous_wakeup
    if threading.current_thread() is not threading.main_thread():
        return False
    for number in signals:
        handler = signal.signal(number, _handle)
        if handler is not _handle:
            _previous[number] = signal.SIG_DFL if handler is None else handler
    if _pipe is None:
        _pipe = os.pipe()
        os.set_blocking(_pipe[1], False)
        threading.Thread(
            target=_listen, args=_pipe[:1], name="resilient-signals", daemon=True
        ).start()
    wakeup = signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)
    if wakeup != _pipe[1]:
        _previous_wakeup = wakeup
    return True


def unwatch() -> None:
    """Puts back what was there before `watch`."""
    global _previous_wakeup
    if threading.current_thread() is not threading.main_thread():
        return
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:
            signal.signal(number, handler)
    if _pipe and _previous_wakeup is not None:
        wakeup = signal.set_wakeup_fd(_previous_wakeup)
        if wakeup != _pipe[1]:  # The user has set another since.
            signal.set_wakeup_fd(wakeup)
        _previous_wakeup = None


def warn_unwatched() -> None:
    log.warning(
        "Signals are not watched: Python handles them only on the main thread, and this loop runs "
        "on %s. SIGTERM will not lead to a save. Train on the main thread, or call "
        "resilient.init() there first.",
        threading.current_thread().name,
    )


def is_watching() -> bool:
    return bool(_previous)


def _note(number: int) -> None:
    inbox.append(Notice(signal.Signals(number).name, 0.0 if hooks.observer.hurried() else None))


def _handle(number: int, frame: FrameType | None) -> None:
    _note(number)  # `_listen` does too, but may not get the interpreter before the next boundary.
    previous = _previous.get(number)
    if callable(previous):
        previous(number, frame)


def _listen(descriptor: int) -> None:
    while numbers := os.read(descriptor, 64):
        for number in set(numbers) & set(_previous):
            _note(number)
        if _previous_wakeup is not None and _previous_wakeup >= 0:  # asyncio's, most likely
            with contextlib.suppress(OSError):
                os.write(_previous_wakeup, numbers)


def _leave_to_parent() -> None:
    """A forked input process must die of SIGTERM, and not report it as the worker's."""
    global _pipe
    unwatch()
    inbox.clear()
    _pipe = None


os.register_at_fork(after_in_child=_leave_to_parent)
