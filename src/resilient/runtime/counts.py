"""Finds a batch size or a length that the script works out from the number of replicas.

One start sees only one number of replicas. So in a pool that may resize, the script gets an `int`
that also knows what it would be in each other group, and passes that on to its products.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from resilient.runtime import ops, pool

_products: dict[
    int, str
] = {}  # those that depend on the group's size, with the lines that made them


class _Count(int):
    by_size: Sequence[int]

    def __mul__(self, other: Any) -> Any:
        return _combine(operator.mul, self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _count(value: int, by_size: Sequence[int]) -> int:
    if len(set(by_size)) == 1:
        return value
    count = _Count(value)
    count.by_size = by_size
    return count


def _combine(how: Callable[[int, int], int], left: Any, right: Any) -> Any:
    if not (isinstance(left, int) and isinstance(right, int)):
        return NotImplemented
    lefts, rights = (getattr(n, "by_size", [n] * len(pool.sizes())) for n in (left, right))
    by_size = [b and how(a, b) for a, b in zip(lefts, rights, strict=True)]
    result = _count(how(int(left), int(right)), by_size)
    stack = ops.here()
    if how is operator.mul and isinstance(result, _Count) and _is_scripts(stack[-3][0]):
        _products.setdefault(int(result), ops.users_line(stack))
    return result


def _is_scripts(file: str) -> bool:
    return not (
        ops.is_ours(file) or any(f"/{n}/" in file for n in ("tensorflow/python", "keras/src"))
    )


def watch(workers: int) -> None:
    kind = tf.distribute.MultiWorkerMirroredStrategy
    original = kind.num_replicas_in_sync.fget

    def num_replicas_in_sync(strategy: Any) -> int:
        replicas: int = original(strategy)
        if not _is_scripts(sys._getframe(1).f_code.co_filename):
            return replicas
        return _count(replicas, [replicas // workers * size for size in pool.sizes()])

    kind.num_replicas_in_sync = property(num_replicas_in_sync)


def judge_batch_size(rows: int) -> None:
    if rows in _products:
        raise pool.refusal(
            f"the script works out its global batch size, {rows}, from the number of replicas, at "
            f"{_products[rows]}. So the batches would change with the number of workers.",
            "Give the global batch a fixed size. If that line is for something else, put int() "
            "around the number of replicas in it.",
        )


def judge_length(*counts: int | None) -> None:
    """Takes the script's numbers of steps or epochs."""
    if any(isinstance(count, _Count) for count in counts):
        raise pool.refusal(
            "the script works out how long it trains from the number of replicas.",
            "Give it a fixed number of steps or epochs, and a fixed global batch size.",
        )
