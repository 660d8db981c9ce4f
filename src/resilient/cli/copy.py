"""usage: resilient copy [--step N] SRC DST

Copies a run, or one of its checkpoints, to a new directory or bucket, and verifies the copy.
"""

from absl import flags

from resilient.cli.steps import parse_step
from resilient.store import run


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("step", None, 'Copy only this step, or "best".', flag_values=values)


def main(values: flags.FlagValues, arguments: list[str]) -> int:
    if len(arguments) != 2:
        raise flags.Error("Name the run directory to copy, and the new one.")
    step = None if values.step is None else parse_step(values.step)
    source, target = map(run.resolve, arguments)
    from resilient.store.copying import copy  # NumPy is slow to import.

    steps = sorted({checkpoint.step for checkpoint in copy(source, target, step)})
    print(f"Copied and verified steps {steps}. A start in {target} goes on from step {steps[-1]}.")
    return 0
