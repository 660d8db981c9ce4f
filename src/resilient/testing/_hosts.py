"""The pool that a drill plays: which workers share a host, and the faults that move hosts."""

from dataclasses import dataclass

from resilient.hooks import Pooled
from resilient.launch.pool.plan import Plan
from resilient.testing._faults import Fault


@dataclass(frozen=True)
class HostLoss(Fault):
    """The signal goes to all workers of one host, which the next attempt then lacks."""

    host: int = 0
    back: int = 0  # the step from which the host may return


@dataclass(frozen=True)
class HostReturn(Fault):
    """Stops the workers with a save, as a pool does to let a host in."""

    host: int = 0


@dataclass(frozen=True)
class Hosts:
    """The drill begins with the plan's most hosts, and takes one away at a time."""

    plan: Plan

    @property
    def count(self) -> int:
        return self.plan.max_hosts

    def workers(self, *, away: bool = False) -> int:
        return sum(self.plan.deal(self.count - away))

    def ranks(self, host: int) -> tuple[int, ...]:
        shares = self.plan.deal(self.count)
        return tuple(range(sum(shares[:host]), sum(shares[: host + 1])))

    def pooled(self, attempt: int, *, away: bool) -> Pooled:
        return self.plan.pooled("drill", attempt, self.count - away)

    def with_fixed_size(self) -> "Hosts":
        return Hosts(Plan(self.plan.min_hosts, self.count, total_workers=self.workers()))
