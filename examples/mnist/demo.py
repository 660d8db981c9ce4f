"""Trains MNIST on two workers twice, once under SIGTERMs, and compares the results."""

import re
import sys
import tempfile
from pathlib import Path

from rich.progress import Progress

from resilient import testing

SCRIPT = Path(__file__).with_name("train.py")
STEPS = 600
FAULTS = [
    testing.Fault(worker=1, step=150),
    testing.Fault(worker=0, step=300),
    testing.Fault(worker=0, step=450, targets=[0, 1]),
]


def train(directory: Path, faults: list[testing.Fault]) -> testing.Run:
    with Progress() as progress:
        bar = progress.add_task(f"{directory.name:12}", total=STEPS)

        def show(step: int) -> None:
            progress.update(bar, completed=step + 1)
            for fault in faults:
                if step == fault.step:
                    print(f"step {step}: SIGTERM to worker(s) {fault.targets or [fault.worker]}")
            if step % 100 == 0 and not sys.stdout.isatty():
                print(f"{directory.name}: step {step} of {STEPS}", flush=True)

        args = [f"--steps={STEPS}"]
        run = testing.run(SCRIPT, args, faults=faults, directory=directory, on_step=show)
    if run.exit_code:
        sys.exit(f"{run.output}\nThe {directory.name} run ended with code {run.exit_code}.")
    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        undisturbed, interrupted = Path(scratch, "undisturbed"), Path(scratch, "interrupted")
        train(undisturbed, [])
        run = train(interrupted, FAULTS)
        different = testing.differences(undisturbed, interrupted)
    print(f"\nrestarts: {len(run.attempts) - 1}")
    print(re.findall("test accuracy.*", run.output)[0])
    print(f"steps lost: {run.steps_lost}")
    print(f"weights equal the undisturbed run's bit for bit: {'no' if different else 'yes'}")
    if different:
        sys.exit("These differ: " + ", ".join(different))


if __name__ == "__main__":
    main()
