"""usage: resilient drill [--workers N] [OPTIONS] SCRIPT [ARGS]
       resilient drill [--workers N] [OPTIONS] -m MODULE [ARGS]

Answers "will my script really resume?". Runs it undisturbed, and again under SIGTERMs and
SIGKILLs, in scratch run directories, and compares the final state. Exits with 0 or 1.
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
from resilient.launch.process import Message
from resilient.launch.warm import Starter
from resilient.store.objects import is_url, locate
from resilient.testing import _drill
from resilient.testing._drill import Drill
from resilient.testing._verdict import verdict


def define(values: flags.FlagValues) -> None:
    to = {"flag_values": values}
    flags.DEFINE_integer("workers", 2, "Worker processes.", lower_bound=1, **to)
    flags.DEFINE_integer("steps", None, "Compare at this step, not the end.", lower_bound=4, **to)
    flags.DEFINE_list("faults", "term,kill", "The kinds of fault: term, kill or both.", **to)
    flags.DEFINE_integer("count", 4, "The faults in each loop or fit.", lower_bound=1, **to)
    flags.DEFINE_integer("seed", 0, "Chooses the faults' steps and workers.", **to)
    flags.DEFINE_float("tolerance", 0, "Absolute and relative, for floats.", lower_bound=0, **to)
    flags.DEFINE_string("keep", None, "Keep the runs, in a new folder inside this one.", **to)
    program.define(values, __name__)


def main(values: flags.FlagValues, positional: list[str]) -> int:
    argv = program.python_arguments(values, positional)
    if not values.faults or not set(values.faults) <= _drill.SIGNALS.keys():
        raise flags.Error("--faults takes term, kill, or term,kill.")
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(Display(line_seconds=3)))
        starter = Starter(values.workers, display.line, warm=True)

        def listen(name: str, rank: int, message: Message) -> None:
            if message["event"] == "fault":
                fault = message["fault"]
                display.line(
                    f"step {fault.step}: {signal.Signals(fault.signal).name} to worker {rank}"
                )
            elif rank == 0:
                display.follow(message, name)

        # So that SIGTERM too removes the scratch directories.
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        scratch = _scratch(values.keep, stack)
        stack.callback(starter.close)
        drill = Drill(
            argv, values.workers, scratch, starter, values.steps, values.tolerance, listen
        )
        try:
            lines, passed = verdict(drill, values.faults, values.count, values.seed)
        except KeyboardInterrupt:
            return 130
    print("", *lines, sep="\n")
    if values.keep:
        print(f"To see the interrupted run: resilient report {scratch / 'interrupted' / 'run'}")
    return 0 if passed else 1


def _scratch(keep: str | None, stack: contextlib.ExitStack) -> Path:
    if keep is None:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="resilient-drill-")))
    role = "the folder for --keep"
    if is_url(folder := locate(keep, role)):
        raise ConfigError("A drill can't keep its runs in a bucket. Give --keep a local folder.")
    with paths.using(keep, role):
        Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="drill-", dir=folder))
