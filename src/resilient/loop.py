"""`Loop`: the adapter for custom training loops."""

import contextlib
import os
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Self

from resilient import hooks
from resilient.breaks import Spot, Steps, Watch
from resilient.engine.checkpointer import RunCheckpointer
from resilient.engine.engine import Engine
from resilient.engine.options import Options, is_count
from resilient.errors import RESTART_CODE, CheckpointError, ConfigError
from resilient.log import log
from resilient.notices.sources import Choice
from resilient.protocol.events import Reason
from resilient.store.run import resolve


class Loop:
    """A training loop that survives interruptions. Use it in a `with` block, on every worker.

    Entering restores the newest checkpoint. After a notice all workers save the same step, and
    `steps` raises `Preempted`, a `SystemExit` with the restart code.

    Args:
        directory: The run directory: an `s3://` or `gs://` URL, or a folder that all workers share.
        state: Everything that training changes, by name. What is not in it is not restored.
        grace_period: The seconds from a notice until the process is killed. Training goes on for
            as much of it as is safe. With 0, a notice means save and exit.
        save_every_steps: Also saves whenever the step count is a multiple of this.
        save_every_seconds: The time between saves. By default it follows from their cost and the
            run's history of failures.
        keep: How many checkpoints to keep.
        exit_code: The code that asks for a restart.
        stall_timeout: The seconds after which a step counts as hung, or None for no limit. No
            call of the storage is waited for longer either.
        rescue: Whether to hold a recent copy of the state, to be saved when a worker is lost or a
            step hangs. It is refreshed as often as 1% of the time allows, or at "every_step".
        notices: Sources of notices besides SIGTERM, Slurm's time limit and the cloud's. Each is a
            signal, the path of a notice file, a `timedelta` that limits the life of the process,
            or a function that gives None or False while all is well, and then the seconds left,
            or True if it doesn't know.
        may_change: Names in `state` that start afresh, with a warning, if the checkpoint doesn't
            fit them. A name may be a path, such as "model/optimizer".
        on_inexact: Whether to "warn" or to "stop" on learning that the run may not end as an
            undisturbed one would.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        grace_period: float = 0.0,
        save_every_steps: int | None = None,
        save_every_seconds: float | None = None,
        keep: int = 3,
        exit_code: int = RESTART_CODE,
        stall_timeout: float | None = 1800.0,
        rescue: bool | Literal["every_step"] = True,
        notices: Sequence[Choice] = (),
        may_change: Sequence[str] = (),
        on_inexact: Literal["warn", "stop"] = "warn",
    ) -> None:
        self._options = Options(
            grace_period=grace_period,
            save_every_steps=save_every_steps,
            save_every_seconds=save_every_seconds,
            keep=keep,
            exit_code=exit_code,
            stall_timeout=stall_timeout,
            rescue=rescue,
            notices=notices,
            may_change=may_change,
            on_inexact=on_inexact,
        )
        self._directory = resolve(directory, train=True)
        self._state = state
        self._engine: Engine | None = None
        self._checkpointer: RunCheckpointer
        self._open = False
        self._step = 0
        # These hold [limit, steps done] of calls of `steps`:
        self._pass: list[int] | None = None  # the one whose body is running, if it were left now
        self._left: list[list[int]] = []  # those that `break` left
        self._to_skip: list[list[int]] = []  # those that it left in earlier attempts
        self._watch: Watch  # of the newest call
        self._at_boundary = False  # whether the engine has seen this step's boundary
        self._replayed = False

    def __enter__(self) -> Self:
        if self._engine:
            raise ConfigError("A Loop can be entered only once. Make a new one.")
        self._checkpointer = RunCheckpointer(
            self._options, self._directory, self._state, self._position, self._prepare
        )
        self._engine = self._checkpointer.engine
        self._checkpointer.open(sys._getframe(1))
        self._step = self._checkpointer.step
        self._open, self._block = True, Spot.of(sys._getframe(1))
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        engine = self._running()
        self._open = False
        # `sys.exit` after a `break` is as good an end as any.
        exits = isinstance(error, SystemExit) and not error.code
        if error is None or (exits and self._pass and self._watch.broke):
            error = None
            self._end_pass(engine)
        engine.close(error)

    @property
    def step(self) -> int:
        """The number of steps done, which is the number of the step under way."""
        if self._open and self._checkpointer.first_step:
            self._checkpointer.first_step.knows_step = True
        return self._step

    def steps(self, limit: int) -> Iterator[int]:
        """Yields the step numbers still to do, up to `limit - 1`, and saves after the last.

        It may be called again with a larger limit. Leaving it by `break`, which all workers must
        do together, counts the step as done and the call as finished. An exception does neither.
        """
        engine = self._running()
        if not is_count(limit, 0):
            raise ConfigError(f"steps() takes a whole number, 0 or more, not {limit!r}.")
        watch = Watch(self._block, lambda: self._on_break(watch))
        return Steps(self._steps(engine, int(limit), watch), watch)

    def save(self) -> None:
        """Asks for a save when the step under way has ended. One worker's call is enough."""
        self._running().request_save()

    def _steps(self, engine: Engine, limit: int, watch: Watch) -> Generator[int, None, None]:
        self._end_pass(engine)
        self._watch = watch
        if engine.closed:
            raise ConfigError(
                "steps() can't go on after a step that was cut short. To skip a step, catch its "
                "exception inside the loop's body. To end a call early, `break` out of "
                "`for step in loop.steps(n)`."
            )
        end = limit
        if earlier := next((call for call in self._to_skip if call[0] == limit), None):
            self._to_skip.remove(earlier)
            end = earlier[1]
            log.info("steps(%d) was left early, with %d steps done, so it is finished.", limit, end)
        if end < self._step:
            self._replayed = not self._at_boundary
            return
        if self._replayed:
            log.warning(
                "The code after the calls of steps() that were finished has run again, on the "
                "state of step %d. Its changes to state are undone; any others are not.",
                self._step,
            )
            self._replayed = False
            with engine.guard():
                self._checkpointer.restore()
        hooks.observer.recorded({"event": "goal", "steps": end})
        if self._step < end and not self._at_boundary:
            self._boundary(engine, last=False)
        while self._step < end:
            self._checkpointer.begin_step(self._step)
            self._pass = [limit, self._step + 1]
            yield self._step
            self._pass = None
            self._checkpointer.unpin()
            self._step += 1
            self._boundary(engine, last=self._step == end)

    def _boundary(self, engine: Engine, *, last: bool) -> None:
        self._at_boundary = True
        engine.boundary(self._step, last=last)

    def _on_break(self, watch: Watch) -> None:
        """The code after the `for` is no part of the step."""
        if self._pass and self._open and watch is self._watch:
            self._running().end_step()
            with contextlib.suppress(Exception):  # Then the save will fail, and say why.
                self._checkpointer.pin()

    def _end_pass(self, engine: Engine) -> None:
        """Deals with a pass of the loop's body that never came back for the next step."""
        unended, self._pass = self._pass, None
        if unended and (self._watch.broke or self._watch.nothing_could_catch()):
            self._left = [*self._left, unended]
            self._step += 1
            self._boundary(engine, last=True)
            self._checkpointer.unpin()
        elif unended:
            log.warning(
                "THE RUN IS NOT FINISHED: step %d was left by an exception, or in a way that can't "
                "be told from one. The live state may hold half of that step, so it is not saved. "
                "The next start goes on from the last whole step that was kept. To finish early, "
                "write `for step in loop.steps(n)` and `break`, with no variable in between.",
                self._step,
            )
            engine.leave(Reason.ABANDONED)

    def _prepare(self, position: dict[str, Any] | None) -> None:
        if position is not None and not self._open:
            if "left" not in position:
                raise CheckpointError(f"{self._directory} holds a Keras fit. Use another.")
            self._left, self._to_skip = position["left"], list(position["left"])

    def _position(self) -> dict[str, Any]:
        return {"left": self._left}

    def _running(self) -> Engine:
        if not (self._engine and self._open):
            raise ConfigError("Use the loop inside its block: `with resilient.Loop(...) as loop:`.")
        return self._engine
