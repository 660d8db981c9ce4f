"""How much of a short grace period two workers with a large state spend on training."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

from resilient import testing

SCRIPT = Path(__file__).resolve().parent.parent / "tests/scripts/toy.py"
SWITCHES = json.dumps({"ballast": 1024, "pause": 0.05, "steps": 10_000, "grace_period": 15})
NOTICE = 20  # the step


def sample(scratch):
    begun = {}
    with tempfile.TemporaryDirectory(dir=scratch) as folder, contextlib.chdir(folder):
        run = testing.run(
            SCRIPT,
            [SWITCHES],
            faults=[testing.Fault(0, NOTICE)],
            restart=False,
            on_step=lambda step: begun.setdefault(step, time.monotonic()),
        )
        gone = time.monotonic()
    if run.exit_code != 143:
        raise SystemExit(run.output)
    return begun[max(begun)] - begun[NOTICE], gone - begun[NOTICE]


def measure(rounds, scratch):
    trained, gone = zip(*(sample(scratch) for _ in range(rounds)), strict=True)
    return {"trained": trained, "gone": gone}
