"""Runs a script with and without faults, and records its state at every step."""

import dataclasses
import json
import random
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from resilient.errors import ConfigError
from resilient.launch.placement import Placement
from resilient.launch.policy import Outcome, Tally
from resilient.launch.process import Message, Parent
from resilient.launch.tracing import Early
from resilient.launch.warm import Starter
from resilient.launch.worker import Request
from resilient.store import run as run_directory
from resilient.store.arrays import Role, unpack
from resilient.testing._compare import Final
from resilient.testing._faults import Fault
from resilient.testing._hosts import HostLoss, HostReturn, Hosts
from resilient.testing._run import Harness

_FOREVER = 1e9  # The workers' own limits apply.


class Kind(NamedTuple):
    """Of fault."""

    signal: signal.Signals
    whole_host: bool = False

    def __str__(self) -> str:
        return self.signal.name + " to a host" * self.whole_host


_HOST_TERM, _HOST_KILL = Kind(signal.SIGTERM, True), Kind(signal.SIGKILL, True)
KINDS = {  # what each word of --faults stands for
    "term": [Kind(signal.SIGTERM)],
    "kill": [Kind(signal.SIGKILL)],
    "host": [_HOST_TERM, _HOST_KILL],
    "host_term": [_HOST_TERM],
    "host_kill": [_HOST_KILL],
}


@dataclass
class Drill:
    argv: Sequence[str]
    workers: int
    scratch: Path
    starter: Starter
    cap: int | None
    tolerance: float
    listen: Callable[[str, int, Message], None]
    hosts: Hosts | None = None
    resizes: bool = False  # whether the runs are compared as runs on any number of workers
    strict: bool = True  # False allows more than the tolerance, if training magnifies rounding
    began: float = field(default_factory=time.time)
    places: list[tuple[int, int]] = field(default_factory=list)  # (loop, step) for a host's return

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
        self.faults = faults
        self._drill, self.name, self._is_calm = drill, name, not faults
        self._away: HostLoss | None = None  # the fault that took the host that is missing
        self._return: HostReturn | None = None
        self._directories: dict[int, str] = {}
        self._sizes: dict[int, int] = {}  # by loop, the number of workers that last opened it
        self.plan(faults, self.folder / "run", cold=False, timeout=_FOREVER, on_step=None)
        for _ in range(len(faults) + sum(isinstance(f, HostLoss) for f in faults) + 4):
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

    def attempt(self) -> Tally:
        if hosts := self._drill.hosts:
            self.size = hosts.workers(away=bool(self._away))
            self.placement = Placement(self.size)
        self._return = self._plan_return(self._away) if self._away else None
        self._unfired += filter(None, [self._return])
        tally = super().attempt()
        self._unfired = [fault for fault in self._unfired if fault is not self._return]
        if isinstance(self._fault, HostLoss | HostReturn):
            self._away = self._fault if isinstance(self._fault, HostLoss) else None
        return tally

    def _plan_return(self, loss: HostLoss) -> HostReturn | None:
        """At a step that no attempt has begun, so that the others are sure to get there."""
        furthest = max(place[1:] for place in self.result._begun)
        for loop, step in self._drill.places:
            if (loop, step) > furthest and (loop != loss._loop or step >= loss.back):
                return HostReturn(0, step, _loop=loop, host=loss.host)
        return None

    def _armed(self, rank: int) -> list[Fault]:
        """The other faults name workers of the whole group, so they wait until it is whole."""
        return [f for f in super()._armed(rank) if f is self._return or not self._away]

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
        attempt = len(self.result.attempts)
        pooled = drill.hosts.pooled(attempt, away=bool(self._away)) if drill.hosts else None
        return dataclasses.replace(
            request, learn=drill.starter.warm, trace=trace, spare_before=drill.began, pooled=pooled
        )

    def heard(self, rank: int, message: Message) -> None:
        self._drill.starter.heard(rank, message)
        self._drill.listen(self.name, rank, message)
        super().heard(rank, message)
        match message:
            case {"event": "line", "stream": "stdout", "text": text} if rank == 0 and text.strip():
                self.last_line = text
            case {"event": "opened", "loop": loop, "directory": directory}:
                self._directories[loop] = directory
            case {"event": "start", "loop": loop}:
                self._sizes[loop] = self.size
            case {"event": "save", "stand_ins": names}:
                self.stand_ins.update(names)
            case {"event": "restore", "loop": loop, "step": step}:
                self._restored = loop, step
                self.approximate |= message["approximate"]
            case {"event": "inexact", "reason": "worker_count"} if self._drill.resizes:
                pass  # The drill has asked for it.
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
        self._drill.listen(self.name, fault.worker, {"event": "fault", "fault": fault})
        for worker in self.workers:  # A short run could end within its grace period.
            worker.hurry()
        super().inject(fault)

    def finals(self) -> dict[str, Final]:
        found = {
            path.name: Final(*unpack(path.read_bytes())) for path in self.folder.glob("final-*")
        }
        return self._for_any_size(found) if self._drill.resizes else found

    def _for_any_size(self, finals: dict[str, Final]) -> dict[str, Final]:
        """Worker 0's values, with totals in place of its shares, as a resize would keep them."""
        merged = {}
        for loop, size in self._sizes.items():
            names = [f"final-{loop}-{rank}" for rank in range(size)]
            if group := [finals[name] for name in names if name in finals]:
                sums = self._sums(loop) & group[0].values.keys()
                totals = {name: sum(each.values[name] for each in group) for name in sums}
                merged[names[0]] = group[0]._replace(values=group[0].values | totals)
        return merged

    def _sums(self, loop: int) -> set[str]:
        newest = run_directory.checkpoints(run_directory.resolve(self._directories[loop]))[:1]
        return {e.name for each in newest for e in each.manifest().arrays if e.role == Role.SUM}

    def early(self, name: str) -> Early | None:
        path = self.folder / f"early-{name}"
        return Early(*unpack(path.read_bytes())) if path.exists() else None

    @property
    def hosts(self) -> Hosts | None:
        return self._drill.hosts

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


def schedule(calm: Pass, owed: Mapping[int, Sequence[Kind]], rng: random.Random) -> list[Fault]:
    """Spreads the faults that are owed to each loop over it, but not over its ends."""
    faults: list[Fault] = []
    for loop, kinds in owed.items():
        steps, parts = calm.steps(loop)[1:-2], len(kinds)
        for n, kind in enumerate(kinds):
            first = n * len(steps) // parts
            stretch = steps[first : max((n + 1) * len(steps) // parts, first + 1)]
            if kind.whole_host and calm.hosts:
                host, half = rng.randrange(calm.hosts.count), len(stretch) // 2
                step, back = rng.choice(stretch[: half or 1]), rng.choice(stretch[half:])
                ranks = calm.hosts.ranks(host)
                where: dict[str, Any] = {"targets": ranks, "host": host, "back": back}
                faults.append(HostLoss(ranks[0], step, signal=kind.signal, _loop=loop, **where))
            else:
                worker, step = rng.randrange(calm.size), rng.choice(stretch)
                faults.append(Fault(worker, step, signal=kind.signal, _loop=loop))
    return faults


def kind_of(fault: Fault) -> Kind:
    return Kind(signal.Signals(fault.signal or 0), isinstance(fault, HostLoss))
