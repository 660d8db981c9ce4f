"""A Keras 3 model's `train_function` and `test_function` under a multi-worker strategy."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from resilient.keras.distribute import shares
from resilient.runtime import private


def local_parts(strategy: Any, batch: Any) -> tuple[Any, ...]:
    """A distributed batch as plain tensors, one structure for each of this worker's replicas."""

    def plain(column: Any) -> Any:
        if isinstance(column, tf.experimental.Optional):  # how tf.data carries None
            return None
        return tf.convert_to_tensor(column) if isinstance(column, np.ndarray) else column

    return tf.nest.map_structure(plain, strategy.experimental_local_results(batch))


def make_reader() -> Callable[[Iterator[Any]], Iterator[Any]]:
    """Draws from a distributed iterator in a graph, which is several times as fast as `next`."""
    draw = tf.function(lambda iterator: iterator.get_next_as_optional(), autograph=False)

    def drawn(iterator: Iterator[Any]) -> Iterator[Any]:
        while (batch := draw(iterator)).has_value():
            yield batch.get_value()

    return lambda iterator: drawn(iterator) if private.may_end(iterator) else iterator


def make_function(model: Any, step: Callable[[Any], Any]) -> Callable[[Iterator[Any]], Any]:
    """Each call runs `step` on up to `steps_per_execution` batches, and never reads ahead."""
    strategy = model.distribute_strategy
    alone = strategy.num_replicas_in_sync == 1

    @tf.autograph.experimental.do_not_convert
    def run(parts: tuple[Any, ...]) -> Any:
        if alone:
            return strategy.run(step, (parts[0],))
        batch = strategy.experimental_distribute_values_from_function(
            lambda context: parts[context.replica_id_in_sync_group % len(parts)]
        )
        return _run_together(model, step, batch)

    traced = tf.function(run, reduce_retracing=True, jit_compile=alone and model.jit_compile)
    known = set()

    def run_traced(parts: tuple[Any, ...]) -> Any:
        # One graph for any number of rows, so that all workers run the same one.
        specs = tf.nest.map_structure(_any_rows, parts)
        key = tuple(spec for spec in tf.nest.flatten(specs) if isinstance(spec, tf.TensorSpec))
        if key not in known:
            known.add(key)
            traced.get_concrete_function(specs)
        return traced(parts)

    run_one = run if model.run_eagerly else traced if alone else run_traced
    read = make_reader()

    def function(iterator: Iterator[Any]) -> Any:
        batches = read(iterator)
        logs = run_one(local_parts(strategy, next(batches)))
        for batch in itertools.islice(batches, model.steps_per_execution - 1):
            logs = run_one(local_parts(strategy, batch))
        return logs

    return function


def _any_rows(column: Any) -> Any:
    if isinstance(column, tf.Tensor) and column.shape.rank:
        return tf.TensorSpec([None, *column.shape[1:]], column.dtype)
    return column


def _summed_variables(model: Any) -> list[Any]:
    variables = {id(v): v for metric in model.metrics for v in metric.variables}
    return [v for v in variables.values() if v.aggregation == "sum"]


def _is_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype != tf.string


def _run_together(model: Any, step: Callable[[Any], Any], batch: Any) -> Any:
    """Runs one step, and makes its logs those of the global batch with a single all-reduce.

    An entry that holds the result of the metric of its name is worked out again from the metric's
    summed state, since a mean of AUCs is no AUC. Any other number is averaged.
    """
    strategy = model.distribute_strategy

    @tf.autograph.experimental.do_not_convert
    def replica(part: Any) -> Any:
        with shares.sharing(part) as share:
            logs = step(part)
        logs = tf.nest.map_structure(
            lambda v: tf.convert_to_tensor(v) if isinstance(v, keras.Variable | tf.Variable) else v,
            logs,
        )
        results = model.get_metrics_result()
        terms = [variable.value for variable in _summed_variables(model)]
        for name, value in _entries(logs):
            if _is_number(value):
                mine = tf.cast(value, tf.float64)
                result = tf.cast(results.get(name, np.nan), tf.float64)
                differs = tf.reduce_any(mine != result)
                terms += [shares.weighted(mine, share), differs]
        flat = [tf.reshape(tf.cast(term, tf.float64), [-1]) for term in terms]
        return logs, tf.concat([*flat, tf.zeros([1], tf.float64)], 0)  # never empty

    logs, terms = strategy.run(replica, (batch,))
    logs = strategy.experimental_local_results(logs)[0]
    variables = _summed_variables(model)
    sizes = [int(np.prod(variable.shape)) for variable in variables]
    *states, rest = tf.split(strategy.reduce("SUM", terms, axis=None), [*sizes, -1])
    summed = [
        (variable, tf.cast(tf.reshape(state, variable.shape), variable.dtype))
        for variable, state in zip(variables, states, strict=True)
    ]
    with keras.StatelessScope(summed):
        results = model.get_metrics_result()

    values, place = [], 0
    for name, value in _entries(logs):
        result = results.get(name)
        if _is_number(value):
            mean, differs = rest[place], rest[place + 1]
            place += 2
            if result is not None and tf.convert_to_tensor(result).shape.rank == 0:
                mean = tf.where(differs > 0, mean, tf.cast(result, tf.float64))
            value = tf.cast(mean, value.dtype if value.dtype.is_floating else tf.float32)
        elif result is not None:
            value = result
        values.append(value)
    return keras.tree.pack_sequence_as(logs, values)


def _entries(logs: Any) -> list[tuple[Any, Any]]:
    return [(path[-1] if path else None, v) for path, v in keras.tree.flatten_with_path(logs)]
