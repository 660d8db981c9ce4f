"""Runs a script with and without faults, and records its state at every step."""

import dataclasses
import json
import random
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resilient.errors import ConfigError
from resilient.launch.policy import Outcome
from resilient.launch.process import Message, Parent
from resilient.launch.tracing import Early
from resilient.launch.warm import Starter
from resilient.launch.worker import Request
from resilient.store.arrays import unpack
from resilient.testing._compare import Final
from resilient.testing._faults import Fault
from resilient.testing._run import Harness

SIGNALS = {"term": signal.SIGTERM, "kill": signal.SIGKILL}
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
    began: float = field(default_factory=time.time)

    def run(self, name: str, faults: Sequence[Fault] = (), **changes: Any) -> "Pass":
        return Pass(dataclasses.replace(self, **changes), name, faults)


class Pass(Harness):
    """One run of the script, to its end or to the cap."""

    def __init__(self, drill: Drill, name: str, faults: Sequence[Fault]) -> None:
        super().__init__(drill.argv, drill.workers)
        self.folder = drill.scratch / name
        self.folder.mkdir()
        self.last_line = ""
        self.stand_ins: set[str] = set()
        self.warnings: list[str] = []  # the first lines of those that the run may not be exact
        self.approximate = False  # whether it resumed from stand-ins for lost values
        self.resumed: dict[int, set[int]] = {}  # by loop, the steps from which it trained on
        self._restored: tuple[int, int] | None = None
        self.first_steps: dict[int, Message] = {}  # what each worker saw of the script's first
        self.restarted_by: list[Fault] = []
        self._drill, self._name, self._is_calm = drill, name, not faults
        self.plan(faults, self.folder / "run", cold=False, timeout=_FOREVER, on_step=None)
        for _ in range(len(faults) + 4):
            self._capped: set[int] = set()
            self._fault: Fault | None = None
            tally = self.attempt()
            if tally.outcome is Outcome.FINISHED or self.was_capped:
                break
            self.restarted_by += filter(None, [self._fault])
            if tally.error:
                raise ConfigError(f"The script failed in the {name} run:\n{self._traceback()}")
        else:
            raise ConfigError(
                f"The {name} run keeps being restarted:\n{self.result.output[-4000:]}"
            )
        if not any(self.folder.glob("final-*")):
            raise ConfigError(
                "The script took no step in a resilient.Loop or under PreemptionCheckpoint, so "
                "there is nothing to compare."
            )

    @property
    def was_capped(self) -> bool:
        return len(self._capped) == self.size

    def _traceback(self) -> str:
        """That of the worker that met the error, rather than of one that heard of it."""
        last = self.result.attempts[-1]
        failed = [text for text, code in zip(last.output, last.exit_codes, strict=True) if code > 0]
        text = min(failed, key=lambda text: ("WorkerError" in text, "Traceback" not in text))
        return text[max(text.find("Traceback"), 0) :][-4000:]

    def parent(self) -> Parent:
        return self._drill.starter.parent()

    def request(self, rank: int, plain: Request) -> Request:
        drill, request = self._drill, super().request(rank, plain)
        trace = str(self.folder), rank, drill.cap, self._is_calm
        return dataclasses.replace(
            request, learn=drill.starter.warm, trace=trace, spare_before=drill.began
        )

    def heard(self, rank: int, message: Message) -> None:
        self._drill.starter.heard(rank, message)
        self._drill.listen(self._name, rank, message)
        super().heard(rank, message)
        match message:
            case {"event": "line", "stream": "stdout", "text": text} if rank == 0 and text.strip():
                self.last_line = text
            case {"event": "save", "stand_ins": names}:
                self.stand_ins.update(names)
            case {"event": "restore", "loop": loop, "step": step}:
                self._restored = loop, step
                self.approximate |= message["approximate"]
            case {"event": "inexact", "message": text}:
                self.warnings.append(text.partition("\n")[0])
            case {"event": "step", "loop": loop, "step": step} if (loop, step) == self._restored:
                self.resumed.setdefault(loop, set()).add(step)
            case {"event": "first_step", "loop": 0}:
                self.first_steps.setdefault(rank, message)
            case {"event": "capped"}:
                self._capped.add(rank)
                for worker in self.workers if self.was_capped else ():
                    worker.send_signal(signal.SIGKILL)

    def _due(self, rank: int, phase: str, step: int | None, loop: int) -> list[Fault]:
        """A second fault in an attempt would cause no restart of its own."""
        return [] if self._fault else super()._due(rank, phase, step, loop)[:1]

    def inject(self, fault: Fault) -> None:
        self._fault = fault
        self._drill.listen(self._name, fault.worker, {"event": "fault", "fault": fault})
        for worker in self.workers:  # A short run could end within its grace period.
            worker.hurry()
        super().inject(fault)

    def finals(self) -> dict[str, Final]:
        return {
            path.name: Final(*unpack(path.read_bytes())) for path in self.folder.glob("final-*")
        }

    def early(self, name: str) -> Early | None:
        path = self.folder / f"early-{name}"
        return Early(*unpack(path.read_bytes())) if path.exists() else None

    def steps(self, loop: int) -> list[int]:
        return sorted({step for _, each, step in self.result._begun if each == loop})

    def trace(self, rank: int) -> dict[tuple[int, int], dict[str, str]]:
        """Checksums by loop and step. A step that was done again counts as it was done last."""
        found = {}
        for line in (self.folder / f"trace-{rank}").read_text().splitlines():
            if line.endswith("}]"):
                loop, step, prints = json.loads(line)
                found[loop, step] = prints
        return found


def schedule(calm: Pass, owed: Mapping[int, Sequence[int]], rng: random.Random) -> list[Fault]:
    """Spreads the signals that are owed to each loop over it, but not over its ends."""
    faults = []
    for loop, signals in owed.items():
        steps, parts = calm.steps(loop)[1:-2], len(signals)
        for n, each in enumerate(signals):
            first = n * len(steps) // parts
            stretch = steps[first : max((n + 1) * len(steps) // parts, first + 1)]
            worker, step = rng.randrange(calm.size), rng.choice(stretch)
            faults.append(Fault(worker, step, signal=each, _loop=loop))
    return faults
