"""Notebooks, where a cell is run again in the same process, and stopped by an interrupt."""

import signal
import sys
import threading
from types import FrameType
from typing import Any


def cell() -> int | None:
    """The number of the cell that IPython is running, or None anywhere else."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell and int(shell.execution_count)


class Interrupts:
    """Puts a notebook's interrupt off until the step has ended. A second one acts at once."""

    def __init__(self) -> None:
        self.in_step = self.pending = False
        self._previous: Any = None

    def watch(self) -> None:
        if cell() is not None and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGINT, self._handle)

    def unwatch(self) -> None:
        if self._previous is not None and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.pending or not self.in_step:
            raise KeyboardInterrupt
        self.pending = True
