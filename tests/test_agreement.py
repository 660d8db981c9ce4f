"""The real `Agreement` under every order of events, with its messages simulated."""

import copy

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from resilient.protocol import agreement as protocol
from resilient.protocol.agreement import Agreement
from resilient.protocol.messages import Order, Task


class World:
    """Workers that take `steps` steps, and meet in a collective in every `period`th.

    `wishes` are (rank, task) pairs, each of which may come at any moment. A save needs all workers,
    and heeding a notice stops them, unless the boundary is the last.
    """

    def __init__(self, workers, steps, period, wishes):
        self.steps, self.period, self.wishes = steps, period, tuple(wishes)
        self.sides = [Agreement() for _ in range(workers)]
        self.places = ["boundary"] * workers
        self.done = [()] * workers  # the (boundary, task) pairs that each has begun
        self.opened = -1
        self.reports = {}
        self.decisions = ()
        self.owed = Task.NOTHING  # the most that was wished for before the last boundary

    def key(self):
        sides = tuple((s.passed, s.round, s.reported, s.wanted, *s.orders) for s in self.sides)
        rest = self.wishes, self.opened, self.decisions, self.owed, frozenset(self.reports.items())
        return sides, tuple(self.places), tuple(self.done), rest

    def copy(self):
        other = copy.copy(self)
        other.sides = [copy.copy(side) for side in self.sides]
        for side in other.sides:
            side.orders = side.orders.copy()
        other.places, other.done = list(self.places), list(self.done)
        other.reports = dict(self.reports)
        return other

    def successors(self):
        moves = [(World.wish, n) for n in range(len(self.wishes))] + [(World.decide, 0)]
        for rank in range(len(self.sides)):
            moves += [(World.train, rank), (World.open, rank), (World.answer, rank)]
        key = self.key()
        for move, argument in moves:
            world = self.copy()
            move(world, argument)
            if world.key() != key:
                yield world

    def wish(self, index):
        rank, task = self.wishes[index]
        self.wishes = self.wishes[:index] + self.wishes[index + 1 :]
        self.sides[rank].want(task)
        if self.places[rank] != "gone" and self.sides[rank].passed < self.steps - 1:
            self.owed = max(self.owed, task)

    def open(self, rank):
        side = self.sides[rank]
        if side.needs_round and not side.reported:
            self.opened = max(self.opened, side.round)

    def answer(self, rank):
        side = self.sides[rank]
        if side.reported and side.round < len(self.decisions):
            side.accept(self.decisions[side.round])
        elif not side.reported and side.round <= self.opened:
            self.reports[rank] = side.report()

    def decide(self, _):
        if len(self.reports) == len(self.sides):
            self.decisions += (protocol.decide(list(self.reports.values())),)
            self.reports = {}

    def train(self, rank):
        side, place, done = self.sides[rank], self.places[rank], self.done[rank]
        if place == "boundary":
            boundary = side.passed + 1
            if boundary == self.steps and not (done and done[-1][0] == boundary):
                side.want(Task.SAVE)
                assert not side.orders or side.orders[0].target == boundary
            task = side.advance()
            if task:
                self.done[rank] += ((boundary, task),)
                self.places[rank] = "saving"
            elif task is not None:
                self.places[rank] = "gone" if boundary == self.steps else "step"
        elif place == "step":
            meets = side.passed % self.period == self.period - 1
            if not meets or all(other.passed >= side.passed for other in self.sides):
                self.places[rank] = "boundary"
        elif place == "saving" and all(len(other) >= len(done) for other in self.done):
            assert all(other[: len(done)] == done for other in self.done), "saved different steps"
            stop = done[-1][1] is Task.HEED_NOTICE and done[-1][0] < self.steps
            self.places[rank] = "gone" if stop else "boundary"

    def check_end(self):
        assert set(self.places) == {"gone"}, "someone waits for ever"
        assert len(set(self.done)) == 1 and self.done[0]
        assert max(task for _, task in self.done[0]) >= self.owed, "a wish was lost"


def explore(world):
    """Visits every reachable state. Gives the boundaries of the last saves."""
    ends, stack, finished, path = set(), [(world, False)], set(), set()
    while stack:
        world, leaving = stack.pop()
        key = world.key()
        if leaving:
            path.remove(key)
            finished.add(key)
        elif key not in finished:
            assert key not in path, "the workers can go round in a circle"
            assert len(world.decisions) < 12, "rounds never end"
            path.add(key)
            following = list(world.successors())
            stack += [(world, True), *((each, False) for each in following)]
            if not following:
                world.check_end()
                ends.add(world.done[0][-1][0])
    return ends


NOTICE, SAVE = Task.HEED_NOTICE, Task.SAVE


@pytest.mark.parametrize(
    "workers, steps, period, wishes",
    [
        (2, 3, 1, [(0, NOTICE), (1, NOTICE)]),
        (2, 3, 3, [(0, SAVE), (1, NOTICE)]),
        (3, 2, 1, [(2, NOTICE)]),
        (3, 2, 2, [(0, NOTICE)]),
    ],
)
def test_every_interleaving(workers, steps, period, wishes):
    assert explore(World(workers, steps, period, wishes)) == set(range(steps + 1))


def test_the_exploration_finds_a_wrong_target(monkeypatch):
    def hasty(reports):
        return Order(min(r.passed for r in reports) + 1, max(r.task for r in reports))

    monkeypatch.setattr(protocol, "decide", hasty)
    with pytest.raises(AssertionError):
        explore(World(2, 3, 3, [(0, NOTICE)]))


@seed(0)
@settings(max_examples=40, deadline=None, database=None)
@given(st.integers(4, 8), st.integers(1, 8), st.randoms(use_true_random=True), st.data())
def test_random_interleavings_of_more_workers(workers, period, random, data):
    wish = st.tuples(st.integers(0, workers - 1), st.sampled_from([SAVE, NOTICE]))
    world = World(workers, 8, period, data.draw(st.lists(wish, max_size=4)))
    while following := list(world.successors()):
        # Holding wishes back spreads them over the run.
        weights = [0.03 if each.wishes != world.wishes else 1 for each in following]
        [world] = random.choices(following, weights)
    world.check_end()
