"""`Loop`: the adapter for custom training loops."""

import os
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from resilient.errors import RESTART_CODE, ConfigError
from resilient.log import log
from resilient.loop.engine import Engine
from resilient.loop.keeper import RunKeeper
from resilient.loop.options import Options, is_count
from resilient.notices.polling import Source
from resilient.store.directory import resolve


class Loop:
    """A training loop that survives interruptions. Use it in a `with` block, on every worker.

    Entering restores the newest checkpoint. After a notice all workers save the same step, and
    `steps` raises `Preempted`, a `SystemExit` with the restart code.

    Args:
        directory: The run directory, on a file system that all workers share.
        state: Everything that training changes, by name. What is not in it is not restored.
        grace_period: The seconds from a notice until the process is killed. Training goes on for
            as much of it as is safe. With 0, a notice means save and exit.
        save_every_steps: Also saves whenever the step count is a multiple of this.
        save_every_seconds: The time between saves. By default it follows from their cost and the
            run's history of failures.
        keep: How many checkpoints to keep.
        exit_code: The code that asks for a restart.
        notices: Sources of notices besides SIGTERM: functions that give None or False while all
            is well, and then the seconds left, or True if they don't know.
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
        notices: Sequence[Source] = (),
    ) -> None:
        self._options = Options(
            grace_period=grace_period,
            save_every_steps=save_every_steps,
            save_every_seconds=save_every_seconds,
            keep=keep,
            exit_code=exit_code,
            notices=notices,
        )
        self._directory = resolve(directory)
        self._state = state
        self._engine: Engine | None = None
        self._keeper: RunKeeper
        self._open = False
        self._step = 0
        self._limit: int | None = None  # that of the `steps` call whose body is running
        self._left: int | None = None  # that of the call which `break` left at this step
        self._at_boundary = False  # whether the engine has seen this step's boundary
        self._replayed = False

    def __enter__(self) -> Self:
        if self._engine:
            raise ConfigError("A Loop can be entered only once. Make a new one.")
        self._engine = Engine(self._options)
        self._keeper = RunKeeper(self._engine, self._directory, self._state, self._position)
        self._engine.open(self._keeper)
        self._step = self._keeper.step
        self._left = (self._keeper.restored or {}).get("left")
        self._open = True
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        engine = self._running()
        self._open = False
        if error is None:
            self._end_broken_pass(engine)
        engine.close(error)

    @property
    def step(self) -> int:
        """The number of steps done, which is the number of the step under way."""
        return self._step

    def steps(self, limit: int) -> Iterator[int]:
        """Yields the step numbers still to do, up to `limit - 1`, and saves after the last.

        It may be called again with a larger limit. Leaving it by `break`, which all workers must
        do together, counts the step as done and the call as finished.
        """
        engine = self._running()
        if not is_count(limit, 0):
            raise ConfigError(f"steps() takes a whole number, 0 or more, not {limit!r}.")
        return self._steps(engine, int(limit))

    def save(self) -> None:
        """Asks for a save when the step under way has ended. One worker's call is enough."""
        self._running().request_save()

    def _steps(self, engine: Engine, limit: int) -> Iterator[int]:
        self._end_broken_pass(engine)
        if limit == self._left:
            log.info("steps(%d) was left early, at step %d, so it is done.", limit, self._step)
        if limit < self._step or (self._left is not None and limit <= self._left):
            self._replayed = not self._at_boundary
            return
        if self._replayed:
            # The code after the calls that we skipped has run again, and may have changed state.
            self._replayed = False
            with engine.guard():
                self._keeper.restore()
        if self._step < limit and not self._at_boundary:
            self._boundary(engine, last=False)
        while self._step < limit:
            engine.begin_step(self._step)
            self._limit, self._left = limit, None
            yield self._step
            self._limit = None
            self._step += 1
            self._boundary(engine, last=self._step == limit)

    def _boundary(self, engine: Engine, *, last: bool) -> None:
        self._at_boundary = True
        engine.boundary(self._step, last=last)

    def _end_broken_pass(self, engine: Engine) -> None:
        if self._limit is not None:
            self._left, self._limit = self._limit, None
            self._step += 1
            self._boundary(engine, last=True)

    def _position(self) -> dict[str, Any]:
        return {"left": self._left}

    def _running(self) -> Engine:
        if not (self._engine and self._open):
            raise ConfigError("Use the loop inside its block: `with resilient.Loop(...) as loop:`.")
        return self._engine
