"""A mark by which to know a global batch again, even if other replicas share it out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import xxhash

from resilient.runtime import pool

_MODULUS = 1 << 62


class Mark(NamedTuple):
    """Checkpoints hold it as text. Older ones have only `parts`."""

    parts: str  # a checksum of what each replica got
    readers: str = ""  # the numbers of workers and replicas
    rows: int = 0
    content: int = 0  # the sum of the rows' checksums, which is the same for any split

    def __str__(self) -> str:
        return " ".join(map(str, self)) if self.readers else self.parts

    @classmethod
    def read(cls, text: str, readers: str = "") -> "Mark":
        """`readers` is what to assume if the text doesn't say."""
        parts, *rest = text.split(" ")
        return cls(parts, rest[0], int(rest[1]), int(rest[2])) if rest else cls(parts, readers, -1)

    @classmethod
    def of(cls, parts: str, readers: str, measures: Sequence[Sequence[int]]) -> "Mark":
        """`measures` has what `measure` gave for each part of the batch."""
        rows, content = (sum(map(int, column)) for column in zip(*measures, strict=True))
        return cls(parts, readers, rows, content % _MODULUS)

    def differs_from(self, earlier: "Mark") -> bool:
        """False also if that can't be told."""
        if self.readers == earlier.readers:
            return self.parts != earlier.parts
        return earlier.rows >= 0 and self[2:] != earlier[2:]

    def is_resized_from(self, earlier: "Mark") -> bool:
        """Whether the number of rows has changed together with the number of replicas."""
        return self.readers != earlier.readers and earlier.rows not in (-1, self.rows)

    def refuse_other_size(self, earlier: "Mark") -> None:
        """For what should be the same batch."""
        if pool.may_resize() and self.is_resized_from(earlier):
            raise pool.refusal(
                f"the global batch has gone from {earlier.rows} rows to {self.rows} with their "
                "number, so the position in the input means nothing.",
                "Give the global batch a fixed size, and let every worker read the same input.",
            )


def measure(parts: Sequence[Any]) -> tuple[int, int]:
    """The number of rows in these replicas' parts of a batch, and the sum of their checksums."""
    rows = content = 0
    for part in parts:
        columns = [column for column in tf.nest.flatten(part) if _has_rows(column)]
        for first in columns[:1]:
            rows += int(first.nrows() if _is_ragged(first) else first.shape[0])
        for number, column in enumerate(columns):
            content += sum(xxhash.xxh3_64_intdigest(row, number) for row in _rows(column))
    return rows, content % _MODULUS


def _is_ragged(column: Any) -> bool:
    return isinstance(column, tf.RaggedTensor)


def _has_rows(column: Any) -> bool:
    kinds = tf.Tensor, tf.RaggedTensor, tf.SparseTensor
    plain = isinstance(column, kinds) and column.dtype not in (tf.variant, tf.resource)
    return plain and bool(column.shape.rank)


def _rows(column: Any) -> Iterator[bytes]:
    """Of a ragged or sparse tensor, each value counts as a row."""
    if not isinstance(column, tf.Tensor):
        column = column.flat_values if _is_ragged(column) else column.values
    for row in column.numpy():
        is_text = column.dtype == tf.string
        yield b"\0".join(np.array(row, object).flat) if is_text else row.tobytes()
