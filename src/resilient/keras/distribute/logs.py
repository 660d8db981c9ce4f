"""Makes a step's logs those of the global batch, with a single all-reduce.

An entry that holds a metric's result, under any name, is worked out again from the metric's
summed state, since a mean of AUCs is no AUC. Any other number is averaged.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from resilient.keras.distribute import shares


def terms(model: Any, logs: Any, share: Any) -> Any:
    """One replica's part of the all-reduce."""
    results = _numbers(_results(model))
    found = [variable.value for variable in _summed_variables(model)]
    for _, value in _entries(logs):
        if shares.is_number(value):
            mine = tf.cast(value, tf.float64)
            found += [shares.weighted(mine, share), *(mine != result for _, result in results)]
    flat = [tf.reshape(tf.cast(term, tf.float64), [-1]) for term in found]
    return tf.concat([*flat, tf.zeros([1], tf.float64)], 0)  # never empty


def combine(model: Any, logs: Any, parts: Any) -> Any:
    """Takes what the replicas gave: their logs, and their `terms`."""
    strategy = model.distribute_strategy
    logs = strategy.experimental_local_results(logs)[0]
    variables = _summed_variables(model)
    sizes = [int(np.prod(variable.shape)) for variable in variables]
    *states, rest = tf.split(strategy.reduce("SUM", parts, axis=None), [*sizes, -1])
    summed = [
        (variable, tf.cast(tf.reshape(state, variable.shape), variable.dtype))
        for variable, state in zip(variables, states, strict=True)
    ]
    with keras.StatelessScope(summed):
        results = _results(model)
    numbers = _numbers(results)

    values, place = [], 0
    for name, value in _entries(logs):
        if shares.is_number(value):
            best, differs = rest[place], rest[place + 1 : place + 1 + len(numbers)]
            place += 1 + len(numbers)
            # If it equals several results, that of its own name comes last, and so counts.
            for index in sorted(range(len(numbers)), key=lambda n: numbers[n][0] == name):
                best = tf.where(differs[index] > 0, best, numbers[index][1])
            value = tf.cast(best, value.dtype if value.dtype.is_floating else tf.float32)
        values.append(value if shares.is_number(value) else dict(results).get(name, value))
    return keras.tree.pack_sequence_as(logs, values)


def _results(model: Any) -> list[tuple[Any, Any]]:
    return _entries([{metric.name: metric.result()} for metric in model.metrics])


def _numbers(results: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    tensors = ((name, tf.convert_to_tensor(result)) for name, result in results)
    return [(name, tf.cast(each, tf.float64)) for name, each in tensors if shares.is_number(each)]


def _summed_variables(model: Any) -> list[Any]:
    variables = {id(v): v for metric in model.metrics for v in metric.variables}
    return [v for v in variables.values() if v.aggregation == "sum"]


def _entries(logs: Any) -> list[tuple[Any, Any]]:
    return [(path[-1] if path else None, v) for path, v in keras.tree.flatten_with_path(logs)]
