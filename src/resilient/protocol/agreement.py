"""How workers agree on a boundary at which all of them act.

Any worker may open a round. Each then reports the last boundary that it passed, and passes no
other until it has the decision. The target is the largest report plus one, so it lies ahead of
everyone. See docs/architecture.md.
"""

import enum
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass


class Task(enum.IntEnum):
    """What to do at a boundary. A larger task includes the smaller ones."""

    NOTHING = 0
    SAVE = 1
    HEED_NOTICE = 2  # save, and vote on whether to stop


@dataclass(frozen=True)
class Report:
    passed: int
    task: Task


@dataclass(frozen=True)
class Order:
    target: int
    task: Task


def decide(reports: Sequence[Report]) -> Order:
    """The leader's decision on a round."""
    return Order(max(r.passed for r in reports) + 1, max(r.task for r in reports))


class Agreement:
    """One worker's side. Boundaries are numbered from 0; the caller holds a lock around calls."""

    def __init__(self) -> None:
        self.passed = -1
        self.round = 0
        self.reported = False
        self.wanted = Task.NOTHING
        self.orders: deque[Order] = deque()

    def want(self, task: Task) -> None:
        """Asks for `task` at the next boundary that all can reach."""
        self.wanted = max(self.wanted, task)

    @property
    def needs_round(self) -> bool:
        """Whether something is wanted that no order covers yet."""
        return self.wanted > max((o.task for o in self.orders), default=Task.NOTHING)

    def report(self) -> Report:
        """Answers the open round. No boundary is passed until `accept`."""
        self.reported = True
        return Report(self.passed, self.wanted if self.needs_round else Task.NOTHING)

    def accept(self, order: Order) -> None:
        if not self.reported or order.target <= self.passed:
            raise AssertionError(f"got {order} having passed {self.passed} in round {self.round}")
        self.reported = False
        self.round += 1
        if order.task:
            self.orders.append(order)

    def advance(self) -> Task | None:
        """Called at a boundary until it gives `Task.NOTHING`, which means that it is passed.

        Gives None while the worker has to wait for a decision. All workers get the same tasks at
        the same boundaries in the same order.
        """
        if self.orders and self.orders[0].target == self.passed + 1:
            task = self.orders.popleft().task
            if task >= self.wanted:
                self.wanted = Task.NOTHING
            return task
        if self.reported or (self.wanted and self.needs_round):
            return None
        self.passed += 1
        return Task.NOTHING
