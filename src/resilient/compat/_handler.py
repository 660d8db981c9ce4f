"""`PreemptionCheckpointHandler`: the adapter for programs written for TensorFlow's."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from resilient import hooks
from resilient.compat import _seeds
from resilient.compat._config import TerminationConfig, options_for
from resilient.compat._files import Files
from resilient.engine import lifetime
from resilient.engine.engine import Engine
from resilient.errors import CheckpointError, ConfigError, Preempted, WorkerError
from resilient.log import log
from resilient.protocol.events import Restored
from resilient.protocol.messages import Read
from resilient.runtime import pool

_Result = TypeVar("_Result")


class PreemptionCheckpointHandler:
    """Restores when it is made. After a notice, all workers save at the same call and exit.

    Every worker must make the same calls of `run` and `save_checkpoint_if_preempted`.

    Args:
        cluster_resolver: The strategy's, or None for one worker.
        checkpoint_or_checkpoint_manager: A `tf.train.Checkpoint`, or a manager of one.
        checkpoint_dir: Where a bare checkpoint is kept. All workers must share it.
        termination_config: Changes how notices are heard, and how to save and exit.
    """

    _in_use: "PreemptionCheckpointHandler | None" = None

    def __init__(
        self,
        cluster_resolver: Any,
        checkpoint_or_checkpoint_manager: Any,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        termination_config: TerminationConfig | None = None,
    ) -> None:
        if hooks.observer.traces:
            raise ConfigError(
                "A drill can't keep this handler away from your checkpoints. It works with "
                "resilient.Loop and resilient.keras.PreemptionCheckpoint."
            )
        if pool.may_resize():
            raise pool.refusal(
                "PreemptionCheckpointHandler can't tell whether its state and input suit another "
                "number of them.",
                "Use resilient.Loop.",
            )
        jobs = cluster_resolver.cluster_spec().as_dict() if cluster_resolver else {}
        if "ps" in jobs:
            raise NotImplementedError(
                "Parameter servers are not supported. Use MultiWorkerMirroredStrategy."
            )
        listed = len(jobs.get("chief", [])) + len(jobs.get("worker", []))
        if isinstance(cluster_resolver, tf.distribute.cluster_resolver.TPUClusterResolver):
            if listed > 1:
                raise NotImplementedError(
                    "TPUStrategy on several hosts is not supported, since their notices would go "
                    "unheard. Keep TensorFlow's own handler, or save periodically."
                )
            log.warning(
                "This handler has never been run on a TPU. It hears only the notices to this "
                "process and its host, and none from a TPU elsewhere, so also save periodically."
            )
        config = termination_config or TerminationConfig()
        self._options = options_for(config)
        self._exit_fn = config.exit_fn
        self._files = Files(checkpoint_or_checkpoint_manager, checkpoint_dir, config.save_fn)
        self._stopped = False  # by a notice, with an `exit_fn` that returned
        with self._as_tensorflow_ends(), self._starting() as engine:
            if listed > engine.size:
                raise ConfigError(
                    "cluster_resolver lists several workers, but they are not connected. Make the "
                    "MultiWorkerMirroredStrategy before the handler."
                )
            self._calls = self._restored_calls = self._files.restore()
            if len(found := engine.share(Read(self._calls))) > 1:
                raise CheckpointError(
                    f"The workers restored different steps: {[each.step for each in found]}. Let "
                    "all of them read the same checkpoint."
                )

    @contextlib.contextmanager
    def _starting(self) -> Iterator[Engine]:
        lifetime.end_lasting()
        PreemptionCheckpointHandler._in_use = self
        self._engine = engine = Engine(self._options, self._files, handler=True)
        self._files.rank = engine.rank
        lifetime.make_lasting(engine)
        with engine.starting():
            engine.begin_attempt(engine.journal)  # which has no files, and only tells a launcher
            yield engine
            engine.call(Restored(self._calls, None))

    @property
    def total_run_calls(self) -> int:
        """The calls of `run` and `save_checkpoint_if_preempted` so far, across restarts."""
        return self._calls

    def run(
        self, distributed_train_function: Callable[..., _Result], *args: Any, **kwargs: Any
    ) -> _Result:
        """Saves and exits if that is due. Otherwise calls the function, and gives its result."""
        with self._call((), {}), self.watch_preemption_scope():
            return distributed_train_function(*args, **kwargs)

    def save_checkpoint_if_preempted(self, *args: Any, **kwargs: Any) -> None:
        """Saves and exits if that is due. The arguments go to `save_fn` or the manager's `save`."""
        with self._call(args, kwargs):
            pass

    @contextlib.contextmanager
    def watch_preemption_scope(self) -> Iterator[None]:
        """Raises an op error from the block on every worker."""
        try:
            yield
        except tf.errors.OpError as error:
            # The end of the input is how many loops end an epoch.
            if self._engine.size > 1 and type(error) is not tf.errors.OutOfRangeError:
                with self._as_tensorflow_ends():
                    self._engine.close(error)
            raise

    @contextlib.contextmanager
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        if tf.inside_function():
            raise ConfigError(
                "Inside a tf.function the handler would only run during tracing, and never save. "
                "Call it from Python, as in handler.run(train_step)."
            )
        if not self._stopped:
            with self._as_tensorflow_ends():
                self._boundary(args, kwargs)
        try:
            yield
        finally:
            self._engine.end_step()
        if not self._engine.closed:  # The script's own saves must not count a failed step either.
            with self._as_tensorflow_ends(), self._engine.guard():
                self._engine.check_collectives()
        self._calls += 1
        self._files.count(self._calls)  # for the script's own saves
        if self._calls == self._restored_calls + 1:
            _seeds.warn_if_made_late(self._files.checkpoint)

    def _boundary(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._in_use is not self:  # Another handler was used since.
            with self._starting():
                pass
        engine = self._engine
        if engine.closed:
            raise ConfigError("This handler was ended by an error or a notice. Make a new one.")
        self._files.arguments = args, kwargs
        # Before the first step, a save would drop the values of variables that aren't made yet.
        if self._calls > self._restored_calls:
            engine.boundary(self._calls)
        engine.begin_step(self._calls)

    @contextlib.contextmanager
    def _as_tensorflow_ends(self) -> Iterator[None]:
        """Turns the ways in which the engine ends a run into those that the script expects."""
        try:
            yield
        except Preempted:
            if self._exit_fn is None:
                raise
            self._exit_fn()
            if self._engine.failure:  # A worker is lost, so there is no going on.
                raise
            self._stopped = True
        except WorkerError as error:
            failure = self._engine.failure
            kind = getattr(tf.errors, failure.error, None) if failure else None
            if kind and kind in tf.errors.OpError.__subclasses__():
                raise kind(None, None, str(error)) from None
            raise
