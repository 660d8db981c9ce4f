"""Makes the replicas' parts of a batch count as the whole batch would on one worker.

A step of `fit` or `evaluate` runs as if its replica were the only one, so its loss stands for the
whole batch's. Gradients and logs are then averaged, weighted by each replica's share of the rows.
That is right for means. For sums over rows, and whatever else it gets wrong, `probe.py` makes a
`Plan`. The step's code reaches a `Step` through `wrappers.py`.
"""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import tensorflow as tf

from resilient.errors import ConfigError
from resilient.runtime import ops

Site = Hashable  # a place in the step's code, which is the same each time that the step is traced

_current = threading.local()  # Each replica has a thread.


@dataclass
class Plan:
    whole: frozenset[Site] = frozenset()  # the reductions that must be over the global batch
    adds_up: dict[Site, bool] = field(default_factory=dict)  # for gradients and logs, if unusual
    is_linear: bool = True  # whether each of `whole` may be estimated from the replica's own rows
    early: frozenset[Site] = frozenset()  # the tapes whose gradients the step itself works on
    counts: frozenset[Site] = frozenset()  # where it must be told the true number of replicas


class Step:
    """One replica's step, while it is traced or run."""

    def __init__(self, plan: Plan, share: Any) -> None:
        self.plan, self.share = plan, share
        self.doubtful = False  # whether it does something that only a probe can judge
        self._graph = tf.compat.v1.get_default_graph()
        self._visits: Counter[Hashable] = Counter()

    def run(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """Gives the step's logs, with each number as it would be for the whole batch."""
        outer, _current.step = current(), self
        try:
            logs = function(batch)
        finally:
            _current.step = outer
        leaves = [as_tensor(leaf) for leaf in tf.nest.flatten(logs)]
        numbers = [self.number(n, v) if is_number(v) else v for n, v in enumerate(leaves)]
        return tf.nest.pack_sequence_as(logs, numbers)

    def total(self, value: Any) -> Any:
        """The sum over all replicas."""
        return replica().all_reduce("SUM", tf.stop_gradient(tf.cast(value, tf.float64)))

    def reduction(self, site: Site, value: Any, mean_of: Any = None) -> Any:
        """`value` is a sum, unless it is the mean of the given tensor."""
        self.doubtful = True
        return self.whole(value, self.part(value, mean_of)) if site in self.plan.whole else value

    def part(self, value: Any, mean_of: Any) -> Any:
        """This replica's term in the same reduction of the global batch."""
        return value if mean_of is None else self.part_of_mean(value, tf.size(mean_of))

    def part_of_mean(self, mean: Any, count: Any) -> Any:
        """The same for a mean of `count` values."""
        count = tf.stop_gradient(tf.cast(count, tf.float64))
        return weighted(mean, tf.math.divide_no_nan(count, self.total(count)))

    def count(self, site: Site, replicas: int) -> int:
        """What the script's own code is told of the number of replicas."""
        self.doubtful = True
        return replicas if site in self.plan.counts else 1

    def whole(self, value: Any, part: Any) -> Any:
        """Its value is the total. Its gradient is this replica's, ready to be averaged."""
        total = tf.cast(self.total(part), value.dtype)
        if not value.dtype.is_floating:
            return total
        mine = self.summand(part)
        return tf.ensure_shape(total + (mine - tf.stop_gradient(mine)), value.shape)

    def summand(self, value: Any) -> Any:
        """Rescales a term of a sum over replicas, for the weighted average that it will go into."""
        return weighted(value, tf.math.reciprocal_no_nan(self.share))

    def number(self, site: Site, value: Any, *, adds_up: bool = False) -> Any:
        """`adds_up` is what to assume if the plan doesn't say."""
        if not self.plan.adds_up.get(site, adds_up):
            return value
        return self.summand(value if value.dtype.is_floating else tf.cast(value, tf.float64))

    def taped(self, site: Site, gradients: list[Any]) -> list[Any]:
        """A step that clips its gradients, or applies them by itself, needs the global batch's."""
        return self.add_up(self._terms(site, gradients)) if site in self.plan.early else gradients

    def add_up(self, gradients: list[Any]) -> list[Any]:
        return add_up(gradients)

    def update(self, site: Site, apply: Callable[[Any], Any], gradients: Any, of: Any) -> None:
        """Applies the global batch's gradients. `of` has the variables that this changes."""
        try:
            apply(self._terms(site, gradients))
        except RuntimeError as error:
            if not (self.is_nested() and "merge_call" in str(error)):
                raise
            raise ConfigError(
                "This step applies gradients inside a branch or loop, where the replicas can't "
                "combine them. Apply them outside it. To accumulate gradients, use the "
                "optimizer's gradient_accumulation_steps."
            ) from None

    def _terms(self, site: Site, gradients: list[Any]) -> list[Any]:
        weight = tf.sign(self.share) if self.plan.adds_up.get(site) else self.share
        return [None if each is None else weighted(each, weight) for each in gradients]

    def moments(self, layer: Any, compute: Callable[[Any], Any], inputs: Any) -> Any:
        """A replica with no rows keeps its batch statistics."""
        if layer.synchronized:  # Replicas add up these gradients, so the shares must count here.
            found = compute(_with_gradient(inputs, tf.math.reciprocal_no_nan(self.share)))
            return tuple(_with_gradient(each, self.share) for each in found)
        kept = layer.moving_mean, layer.moving_variance
        return tuple(
            tf.where((self.share == 0) & tf.math.is_nan(new), tf.cast(old, new.dtype), new)
            for new, old in zip(compute(inputs), kept, strict=True)
        )

    def site(self, frames: list[FrameType]) -> Site:
        calls = tuple((f.f_code, f.f_lasti) for f in frames if not _is_tensorflows_or_ours(f))
        self._visits[calls] += 1
        return calls, self._visits[calls]

    def is_nested(self) -> bool:
        """Whether we are in a branch, loop or inner function, where no all-reduce can be made."""
        return tf.compat.v1.get_default_graph() is not self._graph


def current() -> Step | None:
    return getattr(_current, "step", None)


@contextlib.contextmanager
def outside_the_step() -> Iterator[None]:
    step, _current.step = current(), None
    try:
        yield
    finally:
        _current.step = step


def callers() -> list[FrameType]:
    """The frames between the caller and the start of the step."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Step.run.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_tensorflows_or_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "/tensorflow/python/" in file or ops.is_ours(file)


def is_ours(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def replica() -> Any:
    """The replica context, if this is one of several replicas of a multi-worker strategy."""
    context = tf.distribute.get_replica_context()
    with outside_the_step():
        several = context and is_ours(context.strategy) and context.num_replicas_in_sync > 1
    return context if several else None


def add_up(gradients: list[Any]) -> list[Any]:
    with outside_the_step():
        present = [each for each in gradients if each is not None]
        totals = iter(replica().all_reduce("SUM", present) if present else ())
    return [None if each is None else next(totals) for each in gradients]


def count_rows(batch: Any) -> Any:
    for column in tf.nest.flatten(batch):
        if isinstance(column, tf.RaggedTensor):
            return column.nrows()
        if isinstance(column, tf.SparseTensor):
            return column.dense_shape[0]
        for inner in tf.nest.flatten(column, expand_composites=True):
            if inner is not column and isinstance(inner, tf.Tensor) and inner.shape.rank:
                return tf.shape(inner)[0]
        if isinstance(column, tf.Tensor) and column.shape.rank != 0:
            return tf.shape(column)[0]
    return 1


def share_of(batch: Any) -> Any:
    """This replica's share of the global batch's rows."""
    rows = tf.cast(count_rows(batch), tf.float64)
    return tf.math.divide_no_nan(rows, replica().all_reduce("SUM", rows))


def is_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype != tf.string


def as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value) if is_variable(value) else value


def is_variable(value: Any) -> bool:
    return tf.is_tensor(value) and hasattr(value, "assign")


def weighted(value: Any, weight: Any) -> Any:
    """`value * weight`, but 0 for no weight: the mean of an empty batch is NaN."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(weighted(value.values, weight), value.indices, value.dense_shape)
    value = tf.convert_to_tensor(value)
    return tf.where(weight > 0, value * tf.cast(weight, value.dtype), tf.zeros([], value.dtype))


def _with_gradient(value: Any, factor: Any) -> Any:
    """`value`, with its gradient multiplied by `factor`."""
    constant = tf.stop_gradient(value)
    return constant + weighted(value - constant, factor)
