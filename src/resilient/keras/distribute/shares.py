"""Makes the replicas' parts of a batch count as the whole batch would on one worker.

In a step of `fit` or `evaluate`, a loss is that of the replica's own rows, as a script written for
one worker expects. Gradients and logs are then averaged, weighted by each replica's share of the
rows. Each function that takes `original` wraps one of Keras's or TensorFlow's.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_REPLICA_STRIDE = 1_000_003  # far from the next layer's seed, which is often this one plus 1

_step = threading.local()  # Each replica has a thread.
_inner_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_ours(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)


def _replica() -> Any:
    """The replica context, if this is one of several replicas of a multi-worker strategy."""
    context = tf.distribute.get_replica_context()
    several = context and is_ours(context.strategy) and context.num_replicas_in_sync > 1
    return context if several else None


def _share() -> Any:
    return getattr(_step, "share", None)


def _fraction(amount: Any) -> Any:
    amount = tf.stop_gradient(tf.cast(amount, tf.float64))
    return tf.math.divide_no_nan(amount, _replica().all_reduce("SUM", amount))


@contextlib.contextmanager
def sharing(batch: Any) -> Iterator[Any]:
    """Surrounds one replica's step. Gives its share of the global batch's rows."""
    columns = [c for c in tf.nest.flatten(batch) if tf.is_tensor(c) and c.shape.rank != 0]
    _step.share = _fraction(tf.shape(columns[0])[0] if columns else 1)
    try:
        yield _step.share
    finally:
        _step.share = None


def weighted(value: Any, weight: Any) -> Any:
    """`value * weight`, but 0 for no weight: the mean of an empty batch is NaN."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(weighted(value.values, weight), value.indices, value.dense_shape)
    value = tf.convert_to_tensor(value)
    return tf.where(weight > 0, value * tf.cast(weight, value.dtype), tf.zeros([], value.dtype))


def _summand(loss: Any) -> Any:
    """Rescales a term of a sum over replicas, for the weighted average that it will go into."""
    return weighted(loss, tf.math.reciprocal_no_nan(_share()))


def leave_unscaled(original: Any, value: Any) -> Any:
    return original(value) if _share() is None else value


def reduce_loss(
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = original(values, sample_weight, mask, reduction, dtype)
    if _share() is None or reduction in (None, "none") or values.shape.rank == 0:
        return loss
    loss = tf.reduce_sum(loss)  # Run eagerly, Keras leaves an empty batch's losses unreduced.
    if reduction == "sum":
        return _summand(loss)
    # These means are not over rows, so the share of the rows is the wrong weight for them.
    counted = None if mask is None else tf.cast(mask, loss.dtype)
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights = tf.cast(sample_weight, loss.dtype)
        counted = weights if counted is None else original(counted, weights, None, "none", dtype)
    return loss if counted is None else _summand(weighted(loss, _fraction(tf.reduce_sum(counted))))


def average_loss(
    original: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
) -> Any:
    loss = original(per_example_loss, sample_weight, global_batch_size)
    if _share() is None:
        return loss
    return loss * _replica().num_replicas_in_sync if global_batch_size is None else _summand(loss)


def regularization_loss(original: Any, regularization_loss: Any) -> Any:
    loss = original(regularization_loss)
    return loss if _share() is None else loss * _replica().num_replicas_in_sync


def update_mean(original: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    """A scalar stands for the whole batch, so all replicas together count as one update."""
    if _share() is not None and tf.is_tensor(values) and values.shape.rank == 0:
        values = tf.where(_share() > 0, values, tf.zeros_like(values))
        if sample_weight is None:
            sample_weight = tf.cast(_share(), metric.dtype)
    return original(metric, values, sample_weight)


def moments(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A replica with no rows keeps its batch statistics."""
    found = original(layer, *args, **kwargs)
    if _share() is None:
        return found
    kept = layer.moving_mean, layer.moving_variance
    return tuple(
        tf.where((_share() == 0) & tf.math.is_nan(new), tf.cast(old, new.dtype), new)
        for new, old in zip(found, kept, strict=True)
    )


def apply(original: Any, optimizer: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
    """Combines gradients first, so that clipping and loss scaling see the total."""
    if _replica() and id(optimizer) not in _inner_optimizers:
        if (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
            _inner_optimizers[id(inner)] = inner
        grads = list(grads)
        present = [g if _share() is None else weighted(g, _share()) for g in grads if g is not None]
        totals = iter(_replica().all_reduce("SUM", present) if present else ())
        grads = [None if g is None else next(totals) for g in grads]
    return original(optimizer, grads, *args, **kwargs)


def already_summed(original: Any, optimizer: Any, pairs: Any) -> Any:
    return pairs if _replica() else original(optimizer, pairs)


def next_seed(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Replicas draw different numbers from a state that stays equal."""
    seed = original(*args, **kwargs)
    if _replica() and tf.is_tensor(seed):
        number = tf.cast(_replica().replica_id_in_sync_group, seed.dtype)
        seed += number * tf.constant([_REPLICA_STRIDE, 0], seed.dtype)
    return seed
