"""usage: resilient run [--workers N] [--cold] [--hosts LIST --rank R] SCRIPT [ARGS]
       resilient run [OPTIONS] -m MODULE [ARGS]

Runs a Python script on N local workers, and restarts them when they are interrupted.
On several hosts, start it once on each: with --hosts, or under a scheduler.
SIGTERM, SIGUSR1 and SIGUSR2 are passed on.
Ctrl-C saves and stops; a second one aborts.
"""

import contextlib
import dataclasses
import os
import signal

from absl import flags

from resilient.cli import program
from resilient.cli.display import Display
from resilient.cli.repeats import Repeats
from resilient.cluster import Cluster
from resilient.launch.parent import NOTICES
from resilient.launch.placement import Placement
from resilient.launch.policy import Tally
from resilient.launch.process import Message, Parent
from resilient.launch.supervisor import Supervisor
from resilient.launch.warm import Starter
from resilient.launch.worker import Request


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("workers", 1, "Workers on this host.", lower_bound=1, flag_values=values)
    flags.DEFINE_string("hosts", None, "All hosts, such as a,b or n[1-4].", flag_values=values)
    flags.DEFINE_integer("rank", None, "This host's place in --hosts.", flag_values=values)
    flags.DEFINE_bool("cold", False, "Import TensorFlow anew at each restart.", flag_values=values)
    program.define(values, __name__)


def main(values: flags.FlagValues, positional: list[str]) -> int:
    argv = program.python_arguments(values, positional)
    hosts = os.environ.get("RESILIENT_HOSTS", "") if values.hosts is None else values.hosts
    if not hosts.strip() and (values.hosts is not None or values.rank):
        raise flags.Error("--hosts must list all hosts, such as a,b or n[1-4].")
    if values.hosts:  # The flag comes before these.
        for name in ("TF_CONFIG", "CLUSTER_SPEC"):
            os.environ.pop(name, None)
    given = {"RESILIENT_HOSTS": values.hosts, "RANK": values.rank}
    os.environ.update({name: str(value) for name, value in given.items() if value is not None})
    launcher = _Launcher(argv, values.workers, cold=values.cold)
    for number in (signal.SIGINT, *NOTICES):
        signal.signal(number, launcher.on_signal)
    with contextlib.closing(launcher.display), contextlib.closing(launcher.starter):
        return launcher.run()


class _Launcher(Supervisor):
    def __init__(self, argv: list[str], workers: int, *, cold: bool) -> None:
        super().__init__(argv, workers)
        self.placement = Placement(workers, Cluster.from_env())
        self.display = Display()
        self.starter = Starter(workers, self.say, warm=not cold)

    def attempt(self) -> Tally:
        self._repeats = Repeats(self.placement.ranks)
        return super().attempt()

    def parent(self) -> Parent:
        return self.starter.parent()

    def request(self, rank: int, plain: Request) -> Request:
        return dataclasses.replace(plain, learn=self.starter.warm, quiet=rank > 0)

    def heard(self, rank: int, message: Message) -> None:
        self.starter.heard(rank, message)
        if message["event"] == "line":
            name, stream = self.placement.ranks[rank], message["stream"]
            for text in self._repeats.news(name, stream, message["text"]):
                for line in text.split("\n"):
                    self.display.worker_line(name, stream, line)
        elif rank == 0:
            self.display.follow(message)

    def say(self, text: str) -> None:
        self.display.line(f"[resilient] {text}")
