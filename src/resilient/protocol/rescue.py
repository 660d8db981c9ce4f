"""Saving the held copy after a failure, through the storage alone, as the leader may be gone.

The first survivor to take a lease writes all of its copy, and commits. The others add only the
values in which theirs differs. If the writer dies too, they start again under the next lease.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from resilient.protocol import limits
from resilient.protocol.commit import Saves
from resilient.protocol.effects import (
    AddOwn,
    CheckWorth,
    CheckWriter,
    CommitRescue,
    Job,
    Look,
    PruneRescue,
    Stand,
    WriteAll,
)
from resilient.protocol.holding import Copy
from resilient.protocol.outbox import Outbox

Jobs = Generator[Job, Any, Any]


class Sight(NamedTuple):
    """What the survivors have left in the folder of this turn."""

    helpers: dict[int, int]  # by rank, the boundary of each one's agreed copy
    planned: bool  # whether the writer has said what it writes
    added: set[int]  # the helpers that have written their own values
    done: bool


class Rescue:
    def __init__(
        self,
        out: Outbox,
        saves: Saves,
        agreed: Copy,
        fresh: Copy | None,
        keep: int | None,
        wait: float,
    ) -> None:
        """The writer gives the others `wait` seconds to join."""
        self._out, self._saves, self._agreed, self._keep = out, saves, agreed, keep
        self._copies = {copy.boundary: copy for copy in (agreed, fresh) if copy}
        self._began, self._wait = out.now, wait

    def run(self) -> Jobs:
        newest = self._copies[max(self._copies)]
        if not (yield CheckWorth(newest.step)):
            return
        for turn in range(self._out.size):
            if (yield Stand(turn, self._agreed.boundary)):
                yield from self._write()
                return
            yield from self._help()
            while (yield CheckWriter()):
                pass
            if (yield Look(pause=False)).done or not (yield CheckWorth(newest.step)):
                return

    def _write(self) -> Jobs:
        others = self._out.size - 1
        sight = yield from self._await(lambda s: len(s.helpers) == others, self._began + self._wait)
        # A helper may have heard a vote whose result we missed. We had voted, so we have that copy.
        boundary = max([self._agreed.boundary, *sight.helpers.values()])
        copy = self._copies.get(boundary, self._agreed)
        yield WriteAll(copy.boundary, copy.state)
        # None of them has more to write than we had.
        limit = 2 * self._out.now - self._began + limits.SHARE
        yield from self._await(lambda s: s.added >= s.helpers.keys(), limit)
        if fields := (yield CommitRescue(self._saves.drifting)):
            self._saves.note(
                copy.step, "rescue", self._out.now - self._began, urgent=False, **fields
            )
            # A mounted bucket may let two survivors write at once, so a spare is always kept.
            yield PruneRescue(self._keep and max(self._keep, 2))

    def _help(self) -> Jobs:
        limit = 2 * self._out.now - self._began + self._wait + limits.SHARE
        if (yield from self._await(lambda sight: sight.planned or sight.done, limit)).planned:
            copies = {boundary: copy.state for boundary, copy in self._copies.items()}
            yield AddOwn(copies, self._saves.drifting)

    def _await(self, enough: Callable[[Sight], bool], limit: float) -> Jobs:
        sight = yield Look(pause=False)
        while not enough(sight) and self._out.now < limit:
            sight = yield Look(pause=True)
        return sight
