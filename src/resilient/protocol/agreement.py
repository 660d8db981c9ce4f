"""How workers agree on a boundary at which all of them act.

Any worker may open a round. Each then reports the last boundary that it passed, and passes no
other until it has the decision. The target is the largest report plus one, so it lies ahead of
everyone. See docs/architecture.md.
"""

from collections import deque
from collections.abc import Sequence

from resilient.protocol.messages import Deadline, Order, Report, Task


def decide(reports: Sequence[Report]) -> Order:
    """The leader's decision on a round."""
    deadlines = (report.deadline for report in reports if report.deadline)
    return Order(
        max(report.passed for report in reports) + 1,
        max(report.task for report in reports),
        min(deadlines, key=lambda deadline: deadline.seconds_left, default=None),
    )


class Agreement:
    """One worker's side. Boundaries are numbered from 0."""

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

    def report(self, deadline: Deadline | None = None) -> Report:
        """Answers the open round. No boundary is passed until `accept`."""
        self.reported = True
        return Report(self.passed, self.wanted if self.needs_round else Task.NOTHING, deadline)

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
