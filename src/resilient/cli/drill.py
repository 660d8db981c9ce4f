"""usage: resilient drill [--workers N] [OPTIONS] SCRIPT [ARGS]

Answers "will my script really resume?". Runs it undisturbed, and again under SIGTERMs and
SIGKILLs, in scratch run directories, and compares the final state. Exits with 0 or 1.
"""

import contextlib
import signal
import tempfile
from pathlib import Path

from absl import flags

from resilient.cli.display import Display
from resilient.errors import ConfigError
from resilient.launch.process import Message
from resilient.launch.warm import Starter
from resilient.log import listing
from resilient.testing import _drill
from resilient.testing._drill import Drill


def define(values: flags.FlagValues) -> None:
    to = {"flag_values": values}
    flags.DEFINE_integer("workers", 2, "Worker processes.", lower_bound=1, **to)
    flags.DEFINE_integer("steps", None, "Compare at this step, not the end.", lower_bound=4, **to)
    flags.DEFINE_list("faults", "term,kill", "The kinds of fault: term, kill or both.", **to)
    flags.DEFINE_integer("count", 4, "The number of faults.", lower_bound=1, **to)
    flags.DEFINE_integer("seed", 0, "Chooses the faults' steps and workers.", **to)
    flags.DEFINE_float("tolerance", 0, "Absolute and relative, for floats.", lower_bound=0, **to)
    flags.DEFINE_string("keep", None, "Keep the runs, in a new folder inside this one.", **to)


def main(values: flags.FlagValues, argv: list[str]) -> int:
    if not argv:
        raise flags.Error("Name the script to drill.")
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

        scratch = _scratch(values.keep, stack)
        stack.callback(starter.close)
        drill = Drill(
            argv, values.workers, scratch, starter, values.steps, values.tolerance, listen
        )
        try:
            lines, passed = _verdict(drill, values)
        except KeyboardInterrupt:
            return 130
    print("", *lines, sep="\n")
    if values.keep:
        print(f"To see the interrupted run: resilient report {scratch / 'interrupted' / 'run'}")
    return 0 if passed else 1


def _scratch(keep: str | None, stack: contextlib.ExitStack) -> Path:
    if keep is None:
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="resilient-drill-")))
    try:
        Path(keep).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="drill-", dir=keep)).resolve()
    except OSError as error:
        raise ConfigError(f"Can't keep the runs in {keep} ({error}).") from error


def _verdict(drill: Drill, values: flags.FlagValues) -> tuple[list[str], bool]:
    calm = drill.run("undisturbed")
    rough = drill.run(
        "interrupted", _drill.schedule(calm, values.faults, values.count, values.seed)
    )
    restarts = len(rough.result.attempts) - 1
    lines = [f"the script's last line: {rough.last_line}"] if rough.last_line else []
    lines.append(
        f"faults: {rough.fired}; restarts: {restarts}; steps lost: {rough.result.steps_lost}"
    )
    if not restarts:
        return [*lines, "FAILED: no fault led to a restart, so nothing was tested."], False
    names = _drill.differing(calm, rough, drill.tolerance)
    if excused := _drill.excused(rough, names):
        lines.append(f"Statistics that went with a killed worker differ:{listing(sorted(excused))}")
        names -= excused
    if not names:
        how = f"within {drill.tolerance:g}" if drill.tolerance else "bit for bit"
        what = "all other state" if excused else "all state"
        return [*lines, f"PASSED: the weights and {what} equal the undisturbed run's {how}."], True
    again = drill.run("undisturbed again")
    if unsteady := _drill.differing(calm, again, drill.tolerance):
        names, first = unsteady, _drill.divergence(calm, again, unsteady)
        finding = (
            "the script isn't deterministic even when undisturbed, so resuming can't be judged"
        )
        cause = (
            "unseeded randomness, or ops that aren't deterministic. Call keras.utils."
            "set_random_seed and tf.config.experimental.enable_op_determinism, or give --tolerance."
        )
    else:
        first = _drill.divergence(calm, rough, names)
        finding, cause = (
            "the script resumes wrongly",
            _drill.likely_cause(rough, first, drill.argv[0]),
        )
    lines.append(f"FAILED: {finding}. These differ at the end:{listing(sorted(names))}")
    if first.step is not None:
        when = f"after step {first.step - 1}" if first.step else "before the first step"
        lines.append(f"The first to differ, {when}:{listing(first.names, 5)}")
    return [*lines, f"Likely cause: {cause}"], False
