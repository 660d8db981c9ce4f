"""Runs a script with and without faults, and explains any difference."""

import dataclasses
import json
import random
import re
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from resilient.errors import ConfigError
from resilient.launch.policy import Outcome
from resilient.launch.process import Message, Parent
from resilient.launch.warm import Starter
from resilient.launch.worker import Request
from resilient.store.arrays import pack, unpack
from resilient.testing._faults import Fault
from resilient.testing._run import Harness

SIGNALS = {"term": signal.SIGTERM, "kill": signal.SIGKILL}
# Records of a fit's training metrics, which a lost worker's share of them goes into.
_FROM_METRICS = re.compile(r"callbacks/(History|CSVLogger)|logs$")
_UNSAVED_RANDOMNESS = re.compile(
    r"tf\.random\.(normal|uniform|truncated_normal|shuffle|categorical|gamma|poisson)\("
    r"|tf\.nn\.dropout\(|tf\.image\.random_\w+\(|(np|numpy)\.random\.(?!default_rng|seed)[a-z]\w+\("
    r"|(?<![.\w])random\.(random|choice|shuffle|randint|uniform|sample|gauss)\("
)
_FOREVER = 1e9  # The workers' own limits apply.


@dataclass
class Drill:
    argv: Sequence[str]
    workers: int
    scratch: Path
    starter: Starter
    cap: int | None
    tolerance: float
    listen: Callable[[str, int, Message], None]

    def run(self, name: str, faults: Sequence[Fault] = ()) -> "Pass":
        return Pass(self, name, faults)


class Pass(Harness):
    """One run of the script, to its end or to the cap."""

    def __init__(self, drill: Drill, name: str, faults: Sequence[Fault]) -> None:
        super().__init__(drill.argv, drill.workers)
        self.folder = drill.scratch / name
        self.folder.mkdir()
        self.last_line = ""
        self.stand_ins: set[str] = set()
        self.resumed_at: set[int] = set()
        self.fired = 0
        self._drill, self._name = drill, name
        self.plan(faults, self.folder / "run", cold=False, timeout=_FOREVER, on_step=None)
        for _ in range(len(faults) + 4):
            self._capped: set[int] = set()
            tally = self.attempt()
            if tally.outcome is Outcome.FINISHED or len(self._capped) == self.size:
                break
            if tally.error:
                output = self.result.attempts[-1].output[tally.error[0]]
                raise ConfigError(f"The script failed in the {name} run:\n{output[-4000:]}")
        else:
            raise ConfigError(
                f"The {name} run keeps being restarted:\n{self.result.output[-4000:]}"
            )
        if not any(self.folder.glob("final-*")):
            raise ConfigError(
                "The script took no step in a resilient.Loop or under PreemptionCheckpoint, so "
                "there is nothing to compare."
            )

    def parent(self) -> Parent:
        return self._drill.starter.parent()

    def request(self, rank: int, plain: Request) -> Request:
        drill, request = self._drill, super().request(rank, plain)
        trace = str(self.folder), rank, drill.cap
        return dataclasses.replace(request, learn=drill.starter.warm, trace=trace)

    def heard(self, rank: int, message: Message) -> None:
        self._drill.starter.heard(rank, message)
        self._drill.listen(self._name, rank, message)
        super().heard(rank, message)
        match message:
            case {"event": "line", "stream": "stdout", "text": text} if rank == 0 and text.strip():
                self.last_line = text
            case {"event": "save", "stand_ins": names}:
                self.stand_ins.update(names)
            case {"event": "restore", "step": step}:
                self.resumed_at.add(step)
            case {"event": "capped"}:
                self._capped.add(rank)
                for worker in self.workers if len(self._capped) == self.size else ():
                    worker.send_signal(signal.SIGKILL)

    def inject(self, fault: Fault) -> None:
        self.fired += 1
        self._drill.listen(self._name, fault.worker, {"event": "fault", "fault": fault})
        for worker in self.workers:  # A short run could end within its grace period.
            worker.hurry()
        super().inject(fault)

    def finals(self) -> dict[str, Any]:
        return {path.name: unpack(path.read_bytes()) for path in self.folder.glob("final-*")}

    def trace(self, rank: int) -> dict[tuple[int, int], dict[str, str]]:
        """Checksums by loop and step. A step that was done again counts as it was done last."""
        found = {}
        for line in (self.folder / f"trace-{rank}").read_text().splitlines():
            if line.endswith("}]"):
                loop, step, prints = json.loads(line)
                found[loop, step] = prints
        return found


def schedule(calm: Pass, kinds: Sequence[str], count: int, seed: int) -> list[Fault]:
    """One fault in each of `count` stretches of the run, taking the kinds in turn."""
    rng = random.Random(seed)
    steps = sorted(set(calm.result.attempts[-1].steps[0]))[1:-2]
    if not steps:
        raise ConfigError("The script takes too few steps to be interrupted. It needs 4 or more.")
    count = min(count, max(len(steps) // 3, 1))
    stretches = (
        steps[n * len(steps) // count : (n + 1) * len(steps) // count] for n in range(count)
    )
    return [
        Fault(rng.randrange(calm.size), rng.choice(stretch), signal=SIGNALS[kinds[n % len(kinds)]])
        for n, stretch in enumerate(stretches)
    ]


def differing(first: Pass, second: Pass, tolerance: float) -> set[str]:
    a, b = first.finals(), second.finals()
    names = set()
    for key in a.keys() | b.keys():
        (step, mine), (other_step, theirs) = a.get(key, (None, {})), b.get(key, (None, {}))
        names |= mine.keys() ^ theirs.keys() | (
            {"(the last step)"} if step != other_step else set()
        )
        names |= {
            n for n in mine.keys() & theirs.keys() if not _alike(mine[n], theirs[n], tolerance)
        }
    return names


def _alike(a: Any, b: Any, tolerance: float) -> bool:
    if not tolerance or type(a) is not type(b):
        return pack(a) == pack(b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_alike(a[key], b[key], tolerance) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_alike(x, y, tolerance) for x, y in zip(a, b, strict=True))
    if isinstance(a, float | np.ndarray | np.generic) and np.asarray(a).dtype.kind in "fcV":
        x, y = (np.asarray(each).astype(complex) for each in (a, b))
        return x.shape == y.shape and np.allclose(x, y, tolerance, tolerance, equal_nan=True)
    return pack(a) == pack(b)


def excused(rough: Pass, names: Collection[str]) -> set[str]:
    """Statistics that a killed worker took with it. They don't decide how training goes on."""
    return {
        n for n in names if n in rough.stand_ins or (rough.stand_ins and _FROM_METRICS.match(n))
    }


@dataclass
class Divergence:
    step: int | None = None  # the steps done when a difference first showed
    names: list[str] = field(default_factory=list)


def divergence(first: Pass, second: Pass, among: Collection[str]) -> Divergence:
    def found() -> Iterator[tuple[tuple[int, int], list[str]]]:
        for rank in range(first.size):
            a, b = first.trace(rank), second.trace(rank)
            for key in sorted(a.keys() & b.keys()):
                if names := sorted(n for n in among if a[key].get(n) != b[key].get(n)):
                    yield key, names
                    break

    earliest = min(found(), default=None)
    return Divergence(earliest[0][1], earliest[1]) if earliest else Divergence()


def likely_cause(rough: Pass, first: Divergence, script: str) -> str:
    said = re.search(
        r"\] (.*(NOT EXACT|not in state|were lost with|not resume exactly).*)", rough.result.output
    )
    source = Path(script).read_text(errors="replace")
    draw = _UNSAVED_RANDOMNESS.search(source)
    if first.step in rough.resumed_at:
        return "these came back from the checkpoint changed. Check their get_state and set_state."
    if draw:
        line = source.count("\n", 0, draw.start()) + 1
        guess = (
            f"randomness that can't be saved, if {draw[0]}...) at {script}:{line} runs in a step. "
            "Draw from a tf.random.Generator or NumPy generator in state. Otherwise, "
        )
    else:
        guess = ""
    guess += (
        "something that training changes is kept outside state, such as a Python counter, a "
        "schedule or an input iterator. Use the loop's step number, or add it to state."
    )
    return guess + (f"\nThe run also logged: {said[1]}" if said else "")
