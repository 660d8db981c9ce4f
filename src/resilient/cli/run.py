"""usage: resilient run [--workers N] SCRIPT [ARGS]

Runs a Python script on N local workers, and restarts them when they are interrupted.
SIGTERM is passed on. Ctrl-C saves and stops; a second one aborts.
"""

import contextlib
import signal
import sys

from absl import flags

from resilient.launch.process import Message, Parent
from resilient.launch.supervisor import Supervisor


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("workers", 1, "Worker processes.", lower_bound=1, flag_values=values)


def main(values: flags.FlagValues, argv: list[str]) -> int:
    if not argv:
        raise flags.Error("Name the script to run.")
    launcher = _Launcher(argv, values.workers)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, launcher.on_signal)
    with contextlib.closing(launcher):
        return launcher.run()


class _Launcher(Supervisor):
    _parent: Parent | None = None

    def parent(self) -> Parent:
        if not (self._parent and self._parent.alive):
            self._parent = Parent()
        return self._parent

    def heard(self, rank: int, message: Message) -> None:
        if message["event"] == "line":
            _print(f"[{rank}] {message['text']}", message["stream"])

    def say(self, text: str) -> None:
        _print(f"[resilient] {text}", "stderr")

    def close(self) -> None:
        if self._parent:
            self._parent.close()


def _print(text: str, stream: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that we write to.
        print(text, file=getattr(sys, stream), flush=True)
