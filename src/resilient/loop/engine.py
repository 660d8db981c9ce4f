"""What happens at the boundaries between steps, whoever reports them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from resilient import hooks
from resilient.cluster import Cluster
from resilient.errors import (
    ConfigError,
    OutageError,
    PeerLostError,
    Preempted,
    ResilientError,
    WorkerError,
)
from resilient.log import log
from resilient.loop.alarm import Alarm, Failure
from resilient.loop.coordinator import Coordinator
from resilient.loop.diagnosis import diagnose, is_departure
from resilient.loop.group import WAIT_SECONDS, Abandoned, Group, LocalService, Service
from resilient.loop.options import Options
from resilient.loop.watchdog import Watchdog
from resilient.notices import signals, sources
from resilient.protocol.agreement import Task
from resilient.protocol.countdown import Countdown
from resilient.runtime import private
from resilient.store.journal import Journal

_UNWIND_SECONDS = 3.0
_RESCUE_PATIENCE = 60.0  # After a failure nobody trains, so the storage gets less time.
_CTRL_C_PATIENCE = 3.0
_CLOSING_SECONDS = 20.0  # for the journal's last lines, and for giving up the run directory


class Keeper(Protocol):
    """Saves and restores for an engine. Every worker's gets the same calls."""

    step: int

    @property
    def busy(self) -> bool:
        """Whether a save is under way."""

    def open(self) -> Journal: ...

    def restore(self) -> None: ...

    def at_boundary(self, step: int, *, last: bool) -> bool:
        """Tells whether to save here and wait for it, which must be the same on all workers."""

    def save(self, kind: str) -> None:
        """Begins a save, unless this boundary has one. Reports its end to `Engine.saved`."""

    def keep_pace(self) -> bool:
        """Waits, with all workers, for the save under way. False if the storage holds it up."""

    def wait(self) -> None:
        """Returns once the newest save has ended, which an outage may have made it do."""

    def await_durable(self) -> None:
        """Returns once the newest save is durable, or raises `OutageError`."""

    def rescue(self) -> None:
        """Saves what it can with no help from peers, while the training thread may be stuck."""

    def release(self, seconds: float, *, lost: bool) -> None:
        """Lets the next attempt in. `lost` tells that a worker is, and that any rescue is over."""

    def close(self) -> None: ...


class Engine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.group = Group(_service(), max(WAIT_SECONDS, options.stall_timeout or 0))
        self.alarm = Alarm(self.group, self._settle)
        self.journal = Journal()
        self.coordinator = Coordinator(self.group, self.alarm, options)
        self._watchdog = Watchdog(self.group, self.alarm, self.coordinator, options)
        self._keeper: Keeper
        self._trained = False
        self._reached_boundary = self._left_boundary = time.monotonic()
        self._held_up = 0.0  # the seconds spent at boundaries
        self._stop_deferred = False
        self._save_owed = False
        self._closed = False
        self._ctrl_c = False

    def open(self, keeper: Keeper) -> None:
        """Takes the run directory and restores the newest checkpoint."""
        self._keeper = keeper
        chosen = sources.chosen_signals(self.options.notices)
        if not signals.watch(chosen) and not signals.is_watching(chosen):
            signals.warn_unwatched()
        self.alarm.start()
        with self.guard():
            self.journal = keeper.open()
            self.journal.record("start", workers=self.group.size)
            self.coordinator.start(self.journal)
            self.alarm.spawn("watchdog", self._watchdog.watch)
            self.alarm.spawn("finish", self._watchdog.watch_for_finish)
            keeper.restore()

    @property
    def closed(self) -> bool:
        return self._closed

    def request_save(self) -> None:
        self.coordinator.want(Task.SAVE)

    def boundary(self, step: int, *, last: bool = False) -> None:
        """Does what is due with `step` steps done, which may be to raise `Preempted`.

        A `last` boundary may be the end of training. It is always saved, and a stop there waits
        until `begin_step` shows that there is more to do.
        """
        try:
            self._boundary(step, last)
        except BaseException as error:
            self.close(error)
            raise

    def pause(self) -> None:
        """A boundary in work that is no training, such as skipping input, to heed notices in it."""
        self.boundary(self._keeper.step)

    def _boundary(self, step: int, last: bool) -> None:
        keeper, coordinator = self._keeper, self.coordinator
        if self.alarm.ended.is_set():
            raise Abandoned
        self._watchdog.at_boundary()
        before, self._reached_boundary = keeper.step, time.monotonic()
        if step > before and not self._trained:  # Its time is mostly that of tracing.
            self._trained = True
            self.journal.record("train", step=step)
        elif self._trained:
            with coordinator.locked_countdown() as countdown:
                countdown.measured_step(time.monotonic() - self._left_boundary)
        wanted = keeper.at_boundary(step, last=last)
        if self._save_owed and not keeper.busy:
            self._save_owed = False
            self.request_save()
        kind = "final" if last else None
        every = self.options.save_every_steps
        if (every and step // every > before // every) or wanted:
            keeper.save(kind or "periodic")
        if wanted:
            keeper.keep_pace()
        must_save = last
        while task := coordinator.next_task(must_save=must_save):
            must_save = False
            if task is Task.SAVE:
                keeper.save(kind or "periodic")
            elif self._time_to_stop(step, kind or "notice"):
                if not last:
                    self._stop()
                self._stop_deferred = True
        if last:
            keeper.await_durable()
        self._left_boundary = time.monotonic()
        if self._trained and not last:
            self._held_up += self._left_boundary - self._reached_boundary
        self._watchdog.away(in_step=not last)

    def _time_to_stop(self, step: int, kind: str) -> bool:
        """Heeds a notice: saves, with training going on meanwhile if all know there is time."""
        log.info("Agreed on step %d.", step)
        self.journal.record("agree", step=step)
        keeper = self._keeper
        if not self._all(not keeper.busy) and self._all_say(Countdown.can_train_on):
            self._save_owed = self.group.rank == 0  # to follow the one under way
            return False
        keeper.wait()
        in_background = self._all_say(Countdown.can_save_in_background)
        keeper.save(kind)
        if in_background:
            return False
        keeper.await_durable()
        return not self._all_say(Countdown.can_train_on)

    def _all_say(self, question: Callable[[Countdown, float], bool]) -> bool:
        with self.coordinator.locked_countdown() as countdown:
            answer = question(countdown, time.monotonic())
        return self._all(answer)

    def _all(self, answer: bool) -> bool:
        return bool(self.group.exchange("main", answer, all))

    def begin_step(self, step: int) -> None:
        if self._stop_deferred:
            self._stop()
        self._watchdog.steps_begun += 1
        self._watchdog.away(in_step=True)
        hooks.observer.reached("step", step)

    def storage_patience(self) -> float:
        """The seconds for which a call of the storage may fail or hang, as things stand."""
        return min(
            self.coordinator.countdown.storage_patience(time.monotonic()),
            self.options.stall_timeout or math.inf,
            _RESCUE_PATIENCE if self.alarm.failure else math.inf,
            _CTRL_C_PATIENCE if self._ctrl_c else math.inf,
        )

    @property
    def out_of_time(self) -> bool:
        return self.coordinator.countdown.must_leave(time.monotonic())

    def began_save(self) -> None:
        with self.coordinator.locked_countdown() as countdown:
            countdown.began_save(time.monotonic())

    def expect_saves_of(self, seconds: float) -> None:
        with self.coordinator.locked_countdown() as countdown:
            countdown.measured_save(seconds)

    def saved(self, step: int, kind: str, seconds: float, outage: float = 0, **more: Any) -> None:
        """`outage` is the part of `seconds` that the next save is not expected to take."""
        self.expect_saves_of(seconds - outage)
        if outage:
            more["outage"] = round(outage, 3)
        left = self.coordinator.seconds_left
        grace = f"; {left:.1f} s of grace left" if 0 < left < float("inf") else ""
        say, verb = (log.warning, "Rescued") if kind == "rescue" else (log.info, "Saved")
        say("%s step %d in %.2f s%s.", verb, step, seconds, grace)
        more["held_up"] = round(self._held_up, 3)
        self.journal.record("save", step=step, kind=kind, seconds=round(seconds, 3), **more)

    def join(self, thread: threading.Thread | None) -> None:
        """Waits for one of the alarm's threads, or for a failure."""
        limit = time.monotonic() + self.group.limit
        while thread and thread.is_alive() and not self.alarm.failure:
            thread.join(0.05)
            if time.monotonic() > limit:
                raise PeerLostError(f"a save did not end within {self.group.limit:g} s")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Ends the run on every worker if the block raises."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Ends the run, as finished or with `error`. May raise what should replace `error`."""
        if self._closed:
            return
        if error is None:
            self._leave("finished", 0)
            self.coordinator.pass_on_notice()
            return
        self._ctrl_c = isinstance(error, KeyboardInterrupt)
        rank, alarm = self.group.rank, self.alarm
        alarm.raise_for(diagnose(error, rank, alarm, self.coordinator, self._watchdog))
        self._fail(error)

    def _stop(self) -> NoReturn:
        code = self.options.exit_code
        self._leave("preempted", code)
        log.info("Exiting with code %d, to be restarted at step %d.", code, self._keeper.step)
        raise Preempted(code)

    def _leave(self, reason: str, code: int) -> None:
        self._watchdog.at_boundary()
        with self.guard():
            hooks.observer.reached("exit", self._keeper.step)
            self._keeper.wait()
            self.alarm.leave(self._watchdog.announce_finish)
            if self.alarm.failure:
                raise Abandoned
        self._record_exit(reason=reason, code=code)
        self._disband()

    def _fail(self, error: BaseException) -> None:
        failure = self.alarm.outcome()
        cause = self.alarm.cause
        self._disband()
        if is_departure(error):
            return
        if failure.restart:
            raise Preempted(self.options.exit_code) from None
        if cause is error:
            return
        if isinstance(cause, ResilientError):
            raise cause from cause.__cause__
        raise WorkerError(f"Worker {failure.rank} failed: {failure.message}") from cause

    def _settle(self, failure: Failure) -> tuple[int, float]:
        """Runs on a background thread, once, after a failure."""
        code = self.options.exit_code if failure.restart else 1
        if failure.stalled:
            log.warning("The stacks of this worker's threads:%s", self.alarm.stacks)
        if failure.restart:
            log.warning("Training can't go on: %s.", failure.message)
            try:
                self._keeper.rescue()
            except Exception as error:  # The last checkpoint is still good for a restart.
                log.error("The held state could not be saved: %s", error)
        else:
            log.error("Stopping, since worker %d failed: %s", failure.rank, failure.message)
        reason, message = "lost" if failure.restart else "error", failure.message[:500]
        self._record_exit(reason=reason, code=code, message=message)
        left = self.coordinator.countdown.until_killed(time.monotonic())
        return code, max(min(_UNWIND_SECONDS, left - 0.7), 0.3)

    def _record_exit(self, **fields: Any) -> None:
        idle, held_up = time.monotonic() - self._reached_boundary, self._held_up
        times = {"idle": round(idle, 3), "held_up": round(held_up, 3)}
        self.journal.record("exit", step=self._keeper.step, **fields, **times)
        seconds = min(self.storage_patience(), _CLOSING_SECONDS)
        if isinstance(self.alarm.cause, OutageError):
            seconds = 0.2  # It has had its time.
        limit = time.monotonic() + seconds
        self.journal.flush(seconds)
        self._keeper.release(max(limit - time.monotonic(), 0.2), lost=fields["reason"] == "lost")

    def _disband(self) -> None:
        self._closed = True
        self._keeper.close()
        self.alarm.disband(self.coordinator.wake, self._watchdog.wake)
        signals.unwatch()


def _service() -> Service:
    if service := private.CoordinationService.find():
        return service
    cluster = Cluster.from_env()
    if cluster._evaluator:
        raise ConfigError(
            f"{cluster._source} makes this process an evaluator, which must not train or save. "
            "Read the run's checkpoints with `for step in resilient.follow(directory, state):`."
        )
    if len(cluster.workers) > 1:
        raise ConfigError(
            "The environment describes several workers, but they are not connected. Call "
            "resilient.init() first, and build the model in its strategy's scope."
        )
    return LocalService()
