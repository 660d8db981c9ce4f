"""What a run is made of: the job, its surroundings, and the faults."""

import random
from dataclasses import dataclass, field

from resilient.protocol import limits
from resilient.protocol.settings import Settings

KINDS = {  # how often each is drawn
    "notice": 8,
    "crash": 6,
    "freeze": 2,  # for good
    "pause": 2,  # a freeze that ends
    "straggle": 2,  # All workers freeze, and wake up during the next attempt.
    "cut": 1,
    "delay": 1,  # The worker's messages take seconds from now on.
    "hang": 2,  # The training thread never leaves its next step.
    "bug": 2,  # An exception in the next step.
    "reset": 1,  # A collective fails, though all workers live.
    "outage": 2,
    "full": 1,  # The storage refuses data.
}


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    after: int  # this many events
    seconds: float = 20.0  # that it lasts; for a notice, until the kill


@dataclass(frozen=True)
class Scenario:
    seed: int = 0
    workers: int = 2
    steps: int = 3
    settings: Settings = field(default_factory=lambda: Settings(stall_timeout=30))
    step_seconds: float = 1.0
    period: int = 1  # Workers meet in a collective in every such step.
    catches: str = "nothing"  # what the script's `except` goes around: "step", "for" or "nothing"
    label_every: int = 0  # Every such step has metrics, and a fresh copy is held before it.
    export_seconds: float = 0.0  # The leader spends these after the last step.
    latency: float = 0.001
    urgent_seconds: float = 0.1  # for one worker's part of a save
    gentle_seconds: float = 0.1  # the same, with nobody waiting
    attempts: int = 1
    faults: tuple[Fault, ...] = ()

    def is_labelled(self, step: int) -> bool:
        return bool(self.label_every) and step % self.label_every == 0

    @property
    def enough_grace(self) -> float:
        """Two steps, the save under way and the last one, the exit, and a few ticks."""
        return 2 * self.step_seconds + 2.5 * (self.urgent_seconds + 0.1) + limits.EXIT + 1.5


def draw(seed):
    rng = random.Random(seed)
    workers, steps = rng.choice([1, 2, 2, 2, 2, 3, 3, 4]), rng.choice([2, 2, 3, 3, 4, 5, 6, 11])
    grace = rng.choice([0, 0, 3, 8, 20])
    settings = Settings(
        grace_period=grace,
        save_every_steps=rng.choice([None, None, None, 2, 3]),
        save_every_seconds=rng.choice([None, None, None, 1.0]),
        keep=rng.choice([1, 1, 2]),
        stall_timeout=rng.choice([15, 15, 15, None]),
        rescue=rng.choice([True, True, True, True, "every_step", False]),
    )
    kinds = rng.choices(list(KINDS), KINDS.values(), k=rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3]))
    events = (45 + 12 * steps) * workers + 30  # about as many as a run has
    faults, catches = [], rng.choice(["nothing", "step", "for"])
    for kind in kinds:
        if settings.stall_timeout or kind != "hang":
            seconds = (
                grace or limits.ASSUMED_GRACE if kind == "notice" else rng.choice([2, 7, 12, 50])
            )
            # Later faults follow closely, so that they strike while the first is being dealt with.
            after = faults[-1].after + rng.randrange(60) if faults else rng.randrange(events)
            faults.append(Fault(kind, rng.randrange(workers), after, seconds))
    urgent = rng.choice([0.01, 0.2, 1.5])
    return Scenario(
        seed,
        workers,
        steps,
        settings,
        step_seconds=rng.choice([0.05, 0.3, 1.0, 3.0]),
        period=rng.choice([1, 1, 1, 3]),
        catches=catches,
        export_seconds=rng.choice([0] * 15 + [4000]),
        latency=rng.choice([0.0005, 0.002, 0.01]),
        urgent_seconds=urgent,
        gentle_seconds=urgent * rng.choice([1, 2, 14]),
        attempts=2 if "straggle" in kinds or rng.random() < 0.15 else 1,
        faults=tuple(faults),
        label_every=rng.choice([0, 0, 0, 0, 1, 3]),
    )
