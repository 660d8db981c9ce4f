"""usage: resilient run [--workers N] [--cold] SCRIPT [ARGS]

Runs a Python script on N local workers, and restarts them when they are interrupted.
SIGTERM is passed on. Ctrl-C saves and stops; a second one aborts.
"""

import contextlib
import dataclasses
import signal
import sys

from absl import flags

from resilient.launch.process import Message, Parent
from resilient.launch.supervisor import Supervisor
from resilient.launch.warm import Starter
from resilient.launch.worker import Request


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("workers", 1, "Worker processes.", lower_bound=1, flag_values=values)
    flags.DEFINE_bool("cold", False, "Import TensorFlow anew at each restart.", flag_values=values)


def main(values: flags.FlagValues, argv: list[str]) -> int:
    if not argv:
        raise flags.Error("Name the script to run.")
    launcher = _Launcher(argv, values.workers, cold=values.cold)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, launcher.on_signal)
    with contextlib.closing(launcher.starter):
        return launcher.run()


class _Launcher(Supervisor):
    def __init__(self, argv: list[str], workers: int, *, cold: bool) -> None:
        super().__init__(argv, workers)
        self.starter = Starter(workers, self.say, warm=not cold)

    def parent(self) -> Parent:
        return self.starter.parent()

    def request(self, rank: int, plain: Request) -> Request:
        return dataclasses.replace(plain, learn=self.starter.warm)

    def heard(self, rank: int, message: Message) -> None:
        self.starter.heard(rank, message)
        if message["event"] == "line":
            _print(f"[{rank}] {message['text']}", message["stream"])

    def say(self, text: str) -> None:
        _print(f"[resilient] {text}", "stderr")


def _print(text: str, stream: str) -> None:
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that we write to.
        print(text, file=getattr(sys, stream), flush=True)
