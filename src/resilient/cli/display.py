"""What the launcher shows: its workers' lines, less the noise, and the progress."""

import contextlib
import os
import re
import sys
import time

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from resilient.launch.process import Message

_NOISE = re.compile(
    r"I0000 00:|WARNING: All log messages before absl::InitializeLog|To enable the following instr"
)
_NO_DRIVER = re.compile(r"E0000 .*failed call to cuInit")
_TRACE = re.compile(r"=== Source Location Trace|/job:\S+$|(external|tensorflow)/\S+:\d+$|$")


class Display:
    def __init__(self, line_seconds: float = 30.0) -> None:
        """Off a terminal, the progress is a plain line every `line_seconds`."""
        self._line_seconds = line_seconds
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            self._bar = Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty())
            self._task = self._bar.add_task("", total=None)
        self._goal: int | None = None
        self._next_line = 0.0
        self._hiding: set[int] = set()  # the workers whose last line was hidden

    def worker_line(self, rank: int, stream: str, text: str) -> None:
        if stream == "stderr" and "TF_CPP_MIN_LOG_LEVEL" not in os.environ:
            expected = _NO_DRIVER.match(text) and not os.path.exists("/proc/driver/nvidia")
            if _NOISE.match(text) or expected or (rank in self._hiding and _TRACE.match(text)):
                self._hiding.add(rank)
                return
            self._hiding.discard(rank)
        self.line(f"[{rank}] {text}", stream)

    def line(self, text: str, stream: str = "stderr") -> None:
        with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that we write to.
            print(text, file=getattr(sys, stream), flush=True)

    def follow(self, message: Message, label: str = "training") -> None:
        """Takes one worker's messages."""
        match message:
            case {"event": "goal", "steps": steps}:
                self._goal = steps
            case {"event": "step", "step": step}:
                self._show(step, label)
            case {"event": "exit", "step": step} if self._bar:
                self._show(step - 1, label)

    def _show(self, step: int, label: str) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step + 1, total=self._goal, description=label)
            self._bar.start()
        elif time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + self._line_seconds
            self.line(
                f"[resilient] {label}: step {step}" + (f" of {self._goal}" if self._goal else "")
            )

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
