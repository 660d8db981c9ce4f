"""Judges a script that resumes well at a fixed size, but ends elsewhere if its workers come and go.

Most networks magnify rounding: a last bit flips a ReLU, and some hundred steps later the weights
are a few percent apart. So a difference at the end is not yet a fault.
"""

import random
from collections.abc import Collection

from resilient.log import listing
from resilient.testing import _alone
from resilient.testing._compare import differing, least_tolerance
from resilient.testing._drill import KINDS, Drill, Pass, schedule

_EARLY_STEPS = 8  # enough for a host to go and come back, and too few for rounding to grow much
_MARGIN = 3  # How far rounding grows is a matter of chance.


def judge(
    drill: Drill, calm: Pass, rough: Pass, alone: _alone.Finding, excused: Collection[str]
) -> tuple[list[str], bool]:
    """Gives lines for the verdict, and whether rounding explains the difference."""

    def beyond(tolerance: float, first: Pass, second: Pass) -> list[str]:
        names = differing(first.finals(), second.finals(), tolerance)
        return [name for name in names if name not in excused]

    gap = least_tolerance(calm.finals(), rough.finals(), excused)
    size = f", arrays by up to {gap:.1g}" if gap > drill.tolerance else ""
    failure = (
        f"FAILED: with a changing number of workers, the run doesn't end within "
        f"{drill.tolerance:g} of an undisturbed one. These differ{size}:"
        + listing(beyond(drill.tolerance, calm, rough))
    )

    def fail(cause: str) -> tuple[list[str], bool]:
        way_out = f"With --total_workers {calm.size} in place of --workers, the same faults pass."
        return [failure, f"Likely cause: {cause}", way_out], False

    if alone.failed:
        return [failure, alone.line.removeprefix("FAILED: ")], False
    if alone.excuse == _alone.RANDOM:
        return fail(
            f"{alone.excuse}, as Dropout does, so another number of workers draws others. The "
            "model may be as good, but it is another one, and no tolerance can show that."
        )
    if alone.excuse:
        return fail(f"{alone.excuse}. So the result depends on the number of workers.")
    steps, early = _early_runs(drill, calm, rough.name)
    if names := beyond(drill.tolerance, *early):
        return fail(
            f"the script depends on the number of workers, for {names[0]} differs after only "
            f"{steps} steps. Look for input that is split by rank, and for uses of the number of "
            "replicas. With 16-bit floats it may be rounding, which needs a larger --tolerance."
        )
    assert drill.hosts
    fewer = drill.hosts.workers(away=True)
    small = drill.run(f"{rough.name}, on fewer workers", workers=fewer, hosts=None)
    usual = least_tolerance(calm.finals(), small.finals(), excused)
    found = (
        f"Undisturbed runs on {fewer} and {calm.size} workers end up to {usual:.1g} apart, and "
        f"over {steps} steps a change of workers stays within {drill.tolerance:g}."
    )
    if names := beyond(max(_MARGIN * usual, drill.tolerance), calm, rough):
        return fail(
            f"something is lost in a later change of workers, as {names[0]} is further off than "
            f"rounding has been seen to take it. {found} If it is chance, another --seed passes."
        )
    if drill.strict:
        return fail(f"training magnifies rounding. {found} Allow more, or use --steps.")
    return [f"Training magnifies rounding, so arrays end up to {gap:.1g} apart. {found}"], True


def _early_runs(drill: Drill, calm: Pass, name: str) -> tuple[int, tuple[Pass, Pass]]:
    """The first steps, undisturbed and with a host that goes. Also gives their number."""
    loop = drill.places[0][0]
    steps = calm.steps(loop)
    cap = steps[_EARLY_STEPS] if len(steps) > _EARLY_STEPS else steps[-1] + 1
    short = drill.run(f"{name}, first steps undisturbed", cap=cap)
    faults = schedule(short, {loop: KINDS["host_term"]}, random.Random(0))
    return cap, (short, drill.run(f"{name}, first steps", faults, cap=cap))
