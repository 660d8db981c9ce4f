"""Every use of TensorFlow's private API, and of what is private to Keras's variables."""

import collections
import contextlib
import importlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.ops import gen_resource_variable_ops as variable_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.trackable.data_structures import NoDependency

from resilient.errors import ConfigError, PeerLostError

PlainVariable = ResourceVariable  # what distributed and Keras variables are made of

_CHECK_KEY = 1 << 30  # far above the keys that TensorFlow hands out
_SIGTERM_KEY = "TF_DEFAULT_PREEMPTION_NOTICE_KEY"
_FROM_A_PEER = re.compile(
    r"Collective ops is aborted|could be from a previous operation|NCCL"
    r"|/tensorflow\.(Worker|Coordination)Service/"
)


def runtime_started() -> bool:
    return context.context()._context_handle is not None


def comes_from_a_peer(error: BaseException) -> bool:
    """Whether `error` is a collective's report of trouble elsewhere."""
    return isinstance(error, tf.errors.OpError) and bool(_FROM_A_PEER.search(error.message))


def is_connection_error(error: BaseException) -> bool:
    """Whether `error` says that a peer is out of reach, rather than that it met an error."""
    errors = tf.errors
    kinds = errors.UnavailableError, errors.DeadlineExceededError, errors.AbortedError
    return comes_from_a_peer(error) and isinstance(error, (*kinds, errors.CancelledError))


class CoordinationService:
    """The service that a MultiWorkerMirroredStrategy runs in its leader. Safe from any thread."""

    def __init__(self, tasks: list[str], rank: int) -> None:
        self._context = context.context()
        self._tasks = tasks
        self.rank = rank
        self.size = len(tasks)

    @classmethod
    def find(cls) -> "CoordinationService | None":
        """The service of this process's strategy, if that has several workers."""
        server = context.context()._collective_ops_server_def
        if server is None:
            return None
        jobs = {job.name: sorted(job.tasks) for job in server.cluster.job}
        tasks = [(job, index) for job in ("chief", "worker") for index in jobs.get(job, [])]
        me = server.job_name, server.task_index
        if len(tasks) < 2 or me not in tasks:
            return None
        return cls([f"/job:{job}/replica:0/task:{index}" for job, index in tasks], tasks.index(me))

    def put(self, key: str, value: str) -> bool:
        try:
            self._context.set_config_key_value(key, value)
        except tf.errors.AlreadyExistsError:
            return False
        except tf.errors.OpError as error:
            raise PeerLostError("the leader is out of reach") from error
        return True

    def get(self, key: str, timeout: float) -> str | None:
        try:
            return str(self._context.get_config_key_value(key, max(int(timeout * 1000), 1)))
        except tf.errors.DeadlineExceededError:
            return None
        except tf.errors.OpError as error:
            raise PeerLostError("the leader is out of reach") from error

    def delete(self, prefix: str) -> None:
        with contextlib.suppress(tf.errors.OpError):
            self._context.delete_config_key_value(prefix)

    def answers(self, rank: int, timeout: float) -> bool:
        try:
            self._context.check_collective_ops_peer_health(self._tasks[rank], int(timeout * 1000))
        except tf.errors.OpError:
            return False
        return True

    def check_collectives(self) -> None:
        """Raises if any collective of this process has failed, since that aborts all later ones."""
        with tf.device("CPU:0"):
            key = _CHECK_KEY + self.rank  # of a group that has only this worker
            tf.raw_ops.CollectiveReduceV2(
                input=0,
                group_size=1,
                group_key=key,
                instance_key=key,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )

    def abort_collectives(self, message: str) -> None:
        self._context.abort_collective_ops(tf.errors.ABORTED, message)

    def swallowed_sigterm(self, timeout: float) -> bool:
        """Whether TensorFlow's own handler took a SIGTERM that was meant for this worker."""
        task = self.get(_SIGTERM_KEY, timeout) or ""
        mine = task.replace("/replica:0", "") == self._tasks[self.rank].replace("/replica:0", "")
        if mine:
            self.delete(_SIGTERM_KEY)  # Or the next loop in this process would hear it again.
        return mine


def local_spec(spec: Any) -> Any:
    """One replica's part of a distributed dataset's `element_spec`. An absent column is None."""

    def local(column: Any) -> Any:
        column = getattr(column, "_value_specs", [column])[0]
        return column if hasattr(column, "shape") else None

    return tf.nest.map_structure(local, spec)


def read(variables: list[tf.Variable]) -> list[np.ndarray]:
    """The variables' values in host memory, with one op for each device.

    On the CPU nothing is copied now: a variable copies itself at its next update.
    """
    handles = [variable.handle for variable in variables]
    by_device = collections.defaultdict(list)
    for index, handle in enumerate(handles):
        by_device[handle.device].append(index)
    values: dict[int, np.ndarray] = {}
    for indices in by_device.values():
        dtypes = [variables[index].dtype.as_datatype_enum for index in indices]
        inputs, attributes = (
            [handles[index] for index in indices],
            ("N", len(indices), "dtypes", dtypes),
        )
        tensors = execute.execute(
            b"_ReadVariablesOp", len(indices), inputs, attributes, context.context()
        )
        values.update((i, np.asarray(t._numpy())) for i, t in zip(indices, tensors, strict=True))
    return [values[index] for index in range(len(variables))]


def assign(variable: tf.Variable, value: np.ndarray) -> None:
    """Sets one device's variable, with none of a strategy's rules, even during a trace."""
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
        tensor = tf.convert_to_tensor(value, variable.dtype)
        variable_ops.assign_variable_op(variable.handle, tensor)


def may_end(iterator: Any) -> bool:
    """Whether `iterator` is distributed, and asks its peers at each draw if they have data left."""
    return isinstance(iterator, tf.distribute.DistributedIterator) and bool(
        getattr(iterator, "_enable_get_next_as_optional", False)
        and iterator._cardinality not in (0, tf.data.INFINITE_CARDINALITY)
    )


def is_trackable(kind: type) -> bool:
    return issubclass(kind, Trackable)


def has_attributes(trackable: Any) -> bool:
    """Whether its children are attributes, rather than items."""
    return isinstance(trackable, AutoTrackable)


def saves_itself(kind: Any) -> bool:
    """Whether `kind` gives TensorFlow's checkpoints tensors, as iterators and tables do."""
    return is_trackable(kind) and kind._serialize_to_tensors is not Trackable._serialize_to_tensors


def serialize(resource: Any) -> dict[str, tuple[str, bytes]]:
    tensors = resource._serialize_to_tensors()
    return {k: (t.dtype.name, tf.io.serialize_tensor(t).numpy()) for k, t in tensors.items()}


def deserialize(resource: Any, state: dict[str, tuple[str, bytes]]) -> None:
    tensors = {k: tf.io.parse_tensor(raw, tf.as_dtype(dtype)) for k, (dtype, raw) in state.items()}
    resource._restore_from_tensors(tensors)


def moved(what: str) -> ConfigError:
    version = importlib.import_module("keras").__version__
    return ConfigError(
        f"Keras {version} has no {what}, which resilient relies on. Install Keras 3.16, which it "
        "was tested with, or a newer release of resilient."
    )


def keras_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise moved(f"{type(owner).__name__}.{name}") from None


def inner_variable(variable: Any) -> Any:
    """Unlike a Keras variable's `value`, never a cast copy or a stand-in."""
    return keras_attribute(variable, "_value")


class AttachmentWatch:
    """Calls `attached(name, child)` when a child is set on a module, or on its lists and dicts.

    It stands in for the queue through which `tf.train.Checkpoint` restores variables that are made
    late, so the call comes before the child's first use.
    """

    def __init__(self, parent: Trackable, attached: Callable[[str, Any], None]) -> None:
        parent._maybe_initialize_trackable()
        self._parent = parent
        self._queue = parent._self_unconditional_deferred_dependencies
        self._attached = attached
        parent._self_unconditional_deferred_dependencies = self

    def pop(self, name: str, default: Any) -> list[Any]:
        return [*self._queue.pop(name, default), _Attachment(name, self._attached)]

    def setdefault(self, name: str, default: Any) -> Any:
        return self._queue.setdefault(name, default)

    def remove(self) -> None:
        # A module would wrap a bare dict, and track it.
        queue = NoDependency(self._queue) if has_attributes(self._parent) else self._queue
        self._parent._self_unconditional_deferred_dependencies = queue


class _Attachment:
    restore_uid = 0

    def __init__(self, name: str, attached: Callable[[str, Any], None]) -> None:
        self.checkpoint = self
        self.restore = lambda child: attached(name, child)
