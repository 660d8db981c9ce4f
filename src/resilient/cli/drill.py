"""usage: resilient drill [--workers N] [OPTIONS] SCRIPT [ARGS]
       resilient drill [--workers N] [OPTIONS] -m MODULE [ARGS]
       resilient drill --hosts H [--workers K | --total_workers N] [OPTIONS] SCRIPT [ARGS]

Answers "will my script really resume?". Runs it undisturbed, and again under SIGTERMs and
SIGKILLs, in scratch run directories, and compares the final state. Exits with 0 or 1.
With --hosts it plays a pool on this machine, from which whole hosts go and come back.
Files that the script itself writes, such as logs and exports, are written as usual.
"""

import contextlib
import signal
import sys
import tempfile
from pathlib import Path

from absl import flags

from resilient import paths
from resilient.cli import program
from resilient.cli.display import Display
from resilient.errors import ConfigError
from resilient.launch.pool.plan import Plan
from resilient.launch.process import Message
from resilient.launch.warm import Starter
from resilient.store.objects import is_url, locate
from resilient.testing._drill import KINDS, Drill, Kind
from resilient.testing._faults import Fault
from resilient.testing._hosts import HostLoss, HostReturn, Hosts
from resilient.testing._verdict import verdict

# The tolerance if the number of workers changes. Sums in another order stay far below it, unless
# training magnifies them, and one step of Adam at its default rate is ten times as much.
_ROUNDING = 1e-4


def define(values: flags.FlagValues) -> None:
    to = {"flag_values": values}
    flags.DEFINE_integer("workers", 2, "Worker processes, on each host.", lower_bound=1, **to)
    flags.DEFINE_integer("hosts", None, "Play a pool of this many hosts.", lower_bound=2, **to)
    text = "The pool's, to refuse what it would. By default, --hosts less one."
    flags.DEFINE_integer("min_hosts", None, text, lower_bound=1, **to)
    text = "Deal this many workers over the hosts present."
    flags.DEFINE_integer("total_workers", None, text, lower_bound=1, **to)
    flags.DEFINE_integer("steps", None, "Compare at this step, not the end.", lower_bound=4, **to)
    text = f"The kinds of fault, among {', '.join(KINDS)}. With --hosts the default is host."
    flags.DEFINE_list("faults", "term,kill", text, **to)
    flags.DEFINE_integer("count", 4, "The faults in each loop or fit.", lower_bound=1, **to)
    flags.DEFINE_integer("seed", 0, "Chooses the faults' steps and workers.", **to)
    text = "Absolute and relative, for floats. If workers go, the default allows for rounding."
    flags.DEFINE_float("tolerance", 0, text, lower_bound=0, **to)
    flags.DEFINE_string("keep", None, "Keep the runs, in a new folder inside this one.", **to)
    program.define(values, __name__)


def main(values: flags.FlagValues, positional: list[str]) -> int:
    argv = program.python_arguments(values, positional)
    hosts = _hosts(values)
    kinds = _kinds(values)
    workers = hosts.workers() if hosts else values.workers
    resizes = not values.total_workers and any(kind.whole_host for kind in kinds)
    strict = not resizes or bool(values["tolerance"].present)
    tolerance = values.tolerance if strict else _ROUNDING
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(Display(line_seconds=3)))
        starter = Starter(workers, display.line, warm=True)

        def listen(name: str, rank: int, message: Message) -> None:
            if message["event"] == "fault":
                display.line(f"step {message['fault'].step}: {_describe(message['fault'])}")
            elif rank == 0:
                display.follow(message, name)

        # So that SIGTERM too removes the scratch directories.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        scratch = _scratch(values.keep, stack)
        stack.callback(starter.close)
        drill = Drill(
            argv, workers, scratch, starter, values.steps, tolerance, listen, hosts, resizes, strict
        )
        try:
            lines, passed = verdict(drill, kinds, values.count, values.seed)
        except KeyboardInterrupt:
            return 130
    print("", *lines, sep="\n")
    if values.keep:
        print(f"To see the interrupted run: resilient report {scratch / 'interrupted' / 'run'}")
    return 0 if passed else 1


def _hosts(values: flags.FlagValues) -> Hosts | None:
    count, total = values.hosts, values.total_workers
    if count is None:
        if total or values.min_hosts:
            raise flags.Error("--total_workers and --min_hosts need --hosts, such as --hosts 3.")
        return None
    if total and values["workers"].present:
        raise flags.Error("Give --workers for each host, or --total_workers, but not both.")
    if total and total < count:
        raise flags.Error(f"{total} workers leave some of {count} hosts idle. Lower --hosts.")
    if values.min_hosts and values.min_hosts >= count:
        raise flags.Error("--min_hosts must be less than --hosts, so that a host can go.")
    return Hosts(Plan(values.min_hosts or count - 1, count, values.workers, total))


def _kinds(values: flags.FlagValues) -> list[Kind]:
    names = ["host"] if values.hosts and not values["faults"].present else values.faults
    if not names or not set(names) <= KINDS.keys():
        raise flags.Error(f"--faults takes one or more of {', '.join(KINDS)}, such as term,kill.")
    kinds = [kind for name in names for kind in KINDS[name]]
    if not values.hosts and any(kind.whole_host for kind in kinds):
        raise flags.Error("To take a host away, say how many there are, such as --hosts 3.")
    return kinds


def _describe(fault: Fault) -> str:
    if isinstance(fault, HostReturn):
        return f"host {fault.host} comes back"
    name = signal.Signals(fault.signal or 0).name
    if isinstance(fault, HostLoss):
        return f"{name} to all workers of host {fault.host}, which goes away"
    return f"{name} to worker {fault.worker}"


def _scratch(keep: str | None, stack: contextlib.ExitStack) -> Path:
    if keep is None:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="resilient-drill-")))
    role = "the folder for --keep"
    if is_url(folder := locate(keep, role)):
        raise ConfigError("A drill can't keep its runs in a bucket. Give --keep a local folder.")
    with paths.using(keep, role):
        Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="drill-", dir=folder))
