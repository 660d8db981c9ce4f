"""usage: resilient run [--workers N] [--cold] [--hosts LIST --rank R] SCRIPT [ARGS]
       resilient run [OPTIONS] -m MODULE [ARGS]
       resilient run --pool URL --min_hosts A --max_hosts B [--workers K | --total_workers N] ...

Runs a Python script on N local workers, and restarts them when they are interrupted.
On several hosts, start it once on each: with --hosts, or under a scheduler.
With --pool, the hosts find each other, and train on when some go and others come.
SIGTERM, SIGUSR1 and SIGUSR2 are passed on.
Ctrl-C saves and stops; a second one aborts.
"""

import contextlib
import os
import signal
from collections.abc import Sequence

from absl import flags

from resilient.cli import program
from resilient.cli.display import Display
from resilient.cli.repeats import Repeats
from resilient.cluster import Cluster
from resilient.launch.launcher import Launcher
from resilient.launch.parent import NOTICES
from resilient.launch.placement import Placement
from resilient.launch.pool.plan import Plan
from resilient.launch.process import Message

_POOL_FLAGS = "min_hosts", "max_hosts", "total_workers", "address"


def define(values: flags.FlagValues) -> None:
    to = {"flag_values": values}
    count = {"lower_bound": 1, **to}
    flags.DEFINE_integer("workers", 1, "Workers on this host.", **count)
    flags.DEFINE_string("hosts", None, "All hosts, such as a,b or n[1-4].", **to)
    flags.DEFINE_integer("rank", None, "This host's place in --hosts.", **to)
    flags.DEFINE_bool("cold", False, "Import TensorFlow anew at each restart.", **to)
    flags.DEFINE_string("pool", None, "A folder in a bucket or on a shared disk, to meet in.", **to)
    flags.DEFINE_integer("min_hosts", 1, "With fewer hosts, the pool waits.", **count)
    flags.DEFINE_integer("max_hosts", None, "Further hosts in the pool wait as spares.", **count)
    flags.DEFINE_integer("total_workers", None, "Workers to deal over the pool's hosts.", **count)
    flags.DEFINE_string("address", None, "By which the pool's other hosts reach this one.", **to)
    program.define(values, __name__)


def main(values: flags.FlagValues, positional: list[str]) -> int:
    argv, screen = program.python_arguments(values, positional), _Screen()
    launcher = (_fixed if values.pool is None else _pooled)(values, argv, screen)
    for number in (signal.SIGINT, *NOTICES):
        signal.signal(number, launcher.on_signal)
    with contextlib.closing(screen.display), contextlib.closing(launcher.starter):
        return launcher.run()


def _fixed(values: flags.FlagValues, argv: list[str], screen: "_Screen") -> Launcher:
    for name in _POOL_FLAGS:
        if values[name].present:
            raise flags.Error(f"--{name} is for a pool. Give --pool too.")
    hosts = os.environ.get("RESILIENT_HOSTS", "") if values.hosts is None else values.hosts
    if not hosts.strip() and (values.hosts is not None or values.rank):
        raise flags.Error("--hosts must list all hosts, such as a,b or n[1-4].")
    if values.hosts:  # The flag comes before these.
        for name in ("TF_CONFIG", "CLUSTER_SPEC"):
            os.environ.pop(name, None)
    given = {"RESILIENT_HOSTS": values.hosts, "RANK": values.rank}
    os.environ.update({name: str(value) for name, value in given.items() if value is not None})
    launcher = Launcher(argv, values.workers, screen, cold=values.cold)
    launcher.placement = Placement(values.workers, Cluster.from_env())
    return launcher


def _pooled(values: flags.FlagValues, argv: list[str], screen: "_Screen") -> Launcher:
    from resilient.launch.pool.launcher import PoolLauncher  # Other launchers need no store.

    if values["hosts"].present or values["rank"].present:
        raise flags.Error("A pool finds its own hosts. Leave out --hosts and --rank.")
    if values["workers"].present and values.total_workers:
        raise flags.Error("Give --workers, for each host, or --total_workers, but not both.")
    if not values.max_hosts:
        raise flags.Error("Give --max_hosts: the most hosts that may train at once.")
    if "" in (values.pool, values.address):  # as from a variable that isn't set
        raise flags.Error("--pool and --address can't be empty.")
    plan = Plan(values.min_hosts, values.max_hosts, values.workers, values.total_workers)
    return PoolLauncher(argv, screen, plan, values.pool, values.address, cold=values.cold)


class _Screen:
    def __init__(self) -> None:
        self.display = Display()
        self.begin([0])

    def begin(self, ranks: Sequence[int]) -> None:
        self._ranks, self._repeats = ranks, Repeats(ranks)

    def heard(self, index: int, message: Message) -> None:
        if message["event"] == "line":
            name, stream = self._ranks[index], message["stream"]
            for text in self._repeats.news(name, stream, message["text"]):
                for line in text.split("\n"):
                    self.display.worker_line(name, stream, line)
        elif index == 0:
            self.display.follow(message)

    def say(self, text: str) -> None:
        self.display.line(f"[resilient] {text}")
