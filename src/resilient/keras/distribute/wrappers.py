"""What stands in for parts of Keras and TensorFlow during a step, and hands on to its `Step`."""

import contextlib
from types import CodeType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from resilient.keras.distribute import graphs, internals, patches, shares
from resilient.keras.distribute.shares import Site, Step
from resilient.runtime import ops, private

# Reductions below these are no part of a loss, or are dealt with in another way.
_NO_LOSS = frozenset(["_gradient_function", "reduce_weighted_values", "_moments", "apply"])
_TALKS_TO_REPLICAS = frozenset(
    ["all_reduce", "all_gather", "merge_call", "replica_id_in_sync_group"]
)


def installed() -> contextlib.AbstractContextManager[None]:
    part = internals.locate
    return patches.wrapped(
        [
            (*part("reduce_loss"), reduce_loss),
            (*part("moments"), moments),
            (keras.metrics.Mean, "update_state", update_mean),
            (keras.metrics.Sum, "update_state", update_sum),
            (private.Function, "__call__", call_function),
            (tf.GradientTape, "gradient", gradient),
            (*private.SUM_OP, reduce_sum),
            (*private.MEAN_OP, reduce_mean),
            (tf.distribute.MultiWorkerMirroredStrategy, "num_replicas_in_sync", count_replicas),
        ]
    )


def count_replicas(original: Any, strategy: Any) -> int:
    """A step that divides by their number, as Keras and `tf.nn` do, must find that it is alone."""
    if step := shares.current():
        frames = (f for f in shares.callers() if not ops.is_ours(f.f_code.co_filename))
        asker = next(f.f_code for f in frames if f.f_code.co_name != "num_replicas_in_sync")
        if not (
            "/tensorflow/python/distribute/" in asker.co_filename
            or _TALKS_TO_REPLICAS.intersection(asker.co_names)
        ):
            if _is_library(asker):
                return 1
            return step.count(step.site(shares.callers()), original(strategy))
    return original(strategy)


def _is_library(code: CodeType) -> bool:
    return "/keras/src/" in code.co_filename or "/tensorflow/" in code.co_filename


def call_function(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` of the script's becomes part of the step, so that its sums can be seen."""
    library = str(function.__module__).partition(".")[0] in ("tensorflow", "keras", "resilient")
    if shares.current() and not library and private.is_plain(function):
        return private.undecorated(function)(*args, **kwargs)
    return original(function, *args, **kwargs)


def gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    found = original(tape, target, sources, *args, **kwargs)
    step = shares.current()
    if step is None or not all(map(shares.is_variable, tf.nest.flatten(sources))):
        return found
    if step.is_nested() or private.is_taping():
        return found
    return tf.nest.pack_sequence_as(
        found, step.taped(step.site(shares.callers()), tf.nest.flatten(found))
    )


def reduce_sum(original: Any, input: Any, axis: Any, *args: Any, **kwargs: Any) -> Any:
    value = original(input, axis, *args, **kwargs)
    if (step := shares.current()) and (site := _over_rows(step, input, axis)):
        return step.reduction(site, value)
    return value


def reduce_mean(original: Any, input: Any, axis: Any, *args: Any, **kwargs: Any) -> Any:
    value = original(input, axis, *args, **kwargs)
    if (
        (step := shares.current())
        and value.dtype.is_floating
        and (site := _over_rows(step, input, axis))
    ):
        return step.reduction(site, value, input)
    return value


def _over_rows(step: Step, values: Any, axis: Any) -> Site | None:
    """The site of a reduction that may be over the batch's rows, and part of a loss."""
    frames = shares.callers()
    in_function = False  # of the script's. Keras may call one as a metric, for the whole batch.
    for code in (frame.f_code for frame in frames):
        library = _is_library(code)
        if code.co_name.endswith("update_state") and not (library and in_function):
            return None
        if library and code.co_name in _NO_LOSS:
            return None
        in_function |= not (library or ops.is_ours(code.co_filename))
    if step.is_nested() or not isinstance(values, tf.Tensor) or values.dtype.is_complex:
        return None
    site, rank, axes = step.site(frames), values.shape.rank, tf.get_static_value(axis)
    if rank is None or tf.executing_eagerly():
        return site
    first_axis = axes is None or any(each in (0, -rank) for each in np.ravel(axes))
    return site if rank and values.shape[0] is None and first_axis else None


def reduce_loss(
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss = original(values, sample_weight, mask, reduction, dtype)
    step = shares.current()
    if step is None or reduction in (None, "none") or tf.convert_to_tensor(values).shape.rank == 0:
        return loss
    with shares.outside_the_step():
        loss = tf.reduce_sum(loss)  # Run eagerly, Keras leaves an empty batch's losses unreduced.
        if reduction == "sum":
            return step.summand(loss)
        # These means are not over rows, so the share of the rows is the wrong weight for them.
        counted = None if mask is None else tf.cast(mask, loss.dtype)
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights = tf.cast(sample_weight, loss.dtype)
            counted = (
                weights if counted is None else original(counted, weights, None, "none", dtype)
            )
        if counted is None and not step.is_nested():
            values = tf.convert_to_tensor(values)
            if tf.executing_eagerly() or graphs.is_selection(values):
                counted = tf.size(values)
        if counted is None:
            return loss
        return step.summand(step.part_of_mean(loss, tf.reduce_sum(counted)))


def update_mean(original: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    """A scalar stands for the whole batch, so all replicas together count as one update."""
    if (step := shares.current()) and (number := _scalar(values, metric)) is not None:
        number = step.number(step.site(shares.callers()), number)
        values = tf.where(step.share > 0, number, tf.zeros_like(number))
        if sample_weight is None:
            sample_weight = tf.cast(step.share, metric.dtype)
    return original(metric, values, sample_weight)


def update_sum(original: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
    if (step := shares.current()) and (number := _scalar(values, metric)) is not None:
        step.doubtful = True
        values = shares.weighted(
            step.number(step.site(shares.callers()), number, adds_up=True), step.share
        )
    return original(metric, values, sample_weight)


def _scalar(values: Any, metric: Any) -> Any:
    plain = shares.as_tensor(values)
    if isinstance(plain, int | float) or shares.is_number(plain):
        return tf.cast(plain, metric.dtype)
    return None


def moments(original: Any, layer: Any, inputs: Any, mask: Any) -> Any:
    step = shares.current()
    if step is None:
        return original(layer, inputs, mask)
    return step.moments(layer, lambda each: original(layer, each, mask), inputs)
