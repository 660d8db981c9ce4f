"""A script's calls of `Loop.steps` or `Loop.epochs`: which have finished, and how they were left.

A round is one run of the body of the `for` over such a call: a step, or an epoch.
"""

import contextlib
from collections.abc import Generator
from typing import Any, Protocol

from resilient.breaks import Watch
from resilient.engine.checkpointer import RunCheckpointer
from resilient.errors import ConfigError
from resilient.log import log
from resilient.protocol.events import Reason


class Unit(Protocol):
    """What the calls count."""

    name: str  # of the method of `Loop`
    timed: bool  # whether a round takes the time of one step
    step: int  # the number of steps done

    @property
    def done(self) -> int:
        """The number of rounds done."""

    def is_past(self, count: int) -> bool:
        """Whether training has gone on after this many rounds."""

    def position(self) -> dict[str, Any]: ...

    def aim_at(self, count: int) -> None: ...

    def begin(self) -> None: ...

    def settle(self) -> None:
        """Makes the state fit to be saved, if the round was left before it had begun to train."""

    def end(self) -> bool:
        """Counts the round under way as done. False if a step in it was cut short."""

    def close(self) -> None: ...


class BareSteps:
    name = "steps"
    timed = True

    def __init__(self, checkpointer: RunCheckpointer, _: dict[str, Any]) -> None:
        self._checkpointer, self.step = checkpointer, checkpointer.step

    @property
    def done(self) -> int:
        return self.step

    def is_past(self, count: int) -> bool:
        return self.step > count

    def position(self) -> dict[str, Any]:
        return {}

    def aim_at(self, count: int) -> None:
        self._checkpointer.aim_at(count)

    def begin(self) -> None:
        self._checkpointer.begin_step(self.step)

    def settle(self) -> None:
        pass

    def end(self) -> bool:
        self.step += 1
        return True

    def close(self) -> None:
        pass


class Calls:
    def __init__(self, checkpointer: RunCheckpointer, unit: Unit, left: list[list[int]]) -> None:
        self.unit = unit
        self.replayed = False  # whether code has run again that came after a finished call
        self._checkpointer, self._engine = checkpointer, checkpointer.engine
        # These hold [limit, rounds done] of calls:
        self._round: list[int] | None = None  # the one whose body is running, if it were left now
        self._left = left  # those that `break` left
        self._to_skip = list(left)  # those that it left in earlier attempts
        self._watch: Watch  # of the newest call
        self._at_boundary = False  # whether the engine has seen a boundary in this attempt

    @property
    def in_round(self) -> bool:
        return self._round is not None

    @property
    def broke(self) -> bool:
        return self.in_round and self._watch.broke

    def position(self) -> dict[str, Any]:
        return {"left": self._left, **self.unit.position()}

    def run(self, limit: int, watch: Watch) -> Generator[int, None, None]:
        unit = self.unit
        self.end_round()
        self._watch = watch
        self._check_open()
        end = limit
        if earlier := next((call for call in self._to_skip if call[0] == limit), None):
            self._to_skip.remove(earlier)
            end = earlier[1]
            text = "%s(%d) was left early, with %d %s done, so it is finished."
            log.info(text, unit.name, limit, end, unit.name)
        if unit.is_past(end):
            self.replayed = not self._at_boundary
            return
        if self.replayed:
            log.warning(
                "The code after the calls of %s() that were finished has run again, on the "
                "state of step %d. Its changes to state are undone; any others are not.",
                unit.name,
                unit.step,
            )
            self.replayed = False
            with self._engine.guard():
                self._checkpointer.restore()
        unit.aim_at(end)
        if unit.done < end and not self._at_boundary:
            self._boundary(last=False)
        while unit.done < end:
            unit.begin()
            self._round = [limit, unit.done + 1]
            yield unit.done
            self._round = None
            self._checkpointer.unpin()
            if not unit.end():
                self._abandon()
                self._check_open()
            self._boundary(last=unit.done == end)

    def on_break(self, watch: Watch) -> None:
        """The code after the `for` is no part of the round."""
        if self._round and watch is self._watch:
            self._engine.end_step()
            with contextlib.suppress(Exception):  # Then the save will fail, and say why.
                self.unit.settle()
                self._checkpointer.pin()

    def end_round(self) -> None:
        """Deals with a round that never came back for the next one."""
        unended, self._round = self._round, None
        if not unended:
            return
        if (self._watch.broke or self._watch.nothing_could_catch()) and self.unit.end():
            self._left = [*self._left, unended]
            self._boundary(last=True)
            self._checkpointer.unpin()
        else:
            self._abandon()

    def _boundary(self, *, last: bool) -> None:
        self._at_boundary = True
        self._engine.boundary(self.unit.step, last=last, timed=self.unit.timed)

    def _abandon(self) -> None:
        log.warning(
            "THE RUN IS NOT FINISHED: step %d was left by an exception, or in a way that can't "
            "be told from one. The live state may hold half of that step, so it is not saved. "
            "The next start goes on from the last whole step that was kept. To finish early, "
            "write `for %s in loop.%s(n)` and `break`, with no variable in between.",
            self.unit.step,
            self.unit.name.removesuffix("s"),
            self.unit.name,
        )
        self._engine.leave(Reason.ABANDONED)

    def _check_open(self) -> None:
        if self._engine.closed:
            raise ConfigError(
                f"{self.unit.name}() can't go on after a step that was cut short. To skip a step, "
                "catch its exception inside the loop's body. To end a call early, `break` out of "
                "its `for`."
            )
