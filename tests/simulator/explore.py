"""The two ways to choose runs: by seed, and exhaustively."""

import itertools
from collections import Counter
from dataclasses import replace

from resilient.protocol.settings import Settings
from simulator.scenario import Fault, Scenario, draw
from simulator.storage import scripted
from simulator.world import check

_SETTINGS = Settings(keep=1, stall_timeout=10)
_BUSY = Scenario(settings=replace(_SETTINGS, save_every_steps=2, grace_period=8))
_OFTEN = replace(_SETTINGS, save_every_seconds=1)
SMALL_CASES = {
    "plain": Scenario(steps=2, settings=_SETTINGS),
    "catches in the step": replace(_BUSY, workers=3, catches="step"),
    "catches around the loop": replace(_BUSY, workers=1, catches="for"),
    "two catch around the loop": replace(_BUSY, catches="for", gentle_seconds=2),
    "slow saves": Scenario(steps=11, settings=_OFTEN, step_seconds=3, gentle_seconds=19),
    "saves each step": Scenario(
        settings=replace(_SETTINGS, save_every_steps=1), workers=1, step_seconds=0.05
    ),
    "holds every step": Scenario(
        steps=5, settings=replace(_OFTEN, rescue="every_step"), gentle_seconds=1.9
    ),
    "labels": replace(_BUSY, steps=5, label_every=2),
    "exports": Scenario(
        steps=2, settings=replace(_SETTINGS, stall_timeout=60), export_seconds=4000
    ),
    # These put a second fault at every point of dealing with a first.
    "after a notice": replace(_BUSY, faults=(Fault("notice", 1, 120, 8),)),
    "after a crash": replace(_BUSY, workers=3, faults=(Fault("crash", 0, 180),)),
    "after a hang": replace(_BUSY, workers=3, faults=(Fault("hang", 2, 150),)),
}


def seeds(numbers):
    """Gives how often each kind of fault has fired."""
    with scripted():
        return Counter(fault.kind for seed in numbers for fault, _ in check(draw(seed)).fired)


def every_point_of(case, kind):
    """Strikes each worker after each event of the case in turn. Gives the number of runs."""
    scenario = SMALL_CASES[case]
    seconds = scenario.settings.grace_period or 20 if kind == "notice" else 12
    ranks = range(1 if kind in ("straggle", "outage", "full") else scenario.workers)
    with scripted():
        points = range(check(scenario).events)
        for after, rank in itertools.product(points, ranks):
            faults = *scenario.faults, Fault(kind, rank, after, seconds)
            check(replace(scenario, faults=faults, attempts=2 if kind == "straggle" else 1))
    return len(points) * len(ranks)
