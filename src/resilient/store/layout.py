"""Which worker writes which bytes, and in which block of its part."""

import contextlib
import mmap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from resilient.store.arrays import Array
from resilient.store.manifest import Entry, Piece

# Orbax spends about a millisecond on each array, so small ones are copied together. A copy of a
# large one costs more than that.
_SMALL = 1 << 20
_LARGEST_BLOCK = 1 << 30
_PACKED_BLOCK = 8 << 20
_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64  # so that an array can be read where it lies


@dataclass
class Block:
    """Bytes that go in one file. They are copied together only when it is written."""

    chunks: list[np.ndarray]

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    def joined(self) -> np.ndarray:
        if len(self.chunks) == 1:
            return self.chunks[0]
        # Not from malloc, which would keep the memory, once for each thread that has saved.
        memory = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Small pages are slower to fill.
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.concatenate(self.chunks, out=np.frombuffer(memory, np.uint8, self.size))


@dataclass
class Share:
    """What one worker writes."""

    part: str
    blocks: dict[str, Block] = field(default_factory=dict)
    placed: list[tuple[str, Array, tuple[Piece, ...], int | None]] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        """With this part's pieces only. They need checksums, which the blocks needn't wait for."""
        return [
            Entry(name, array.dtype, array.shape, array.role, array.checksum, pieces, worker)
            for name, array, pieces, worker in self.placed
        ]


def share(
    arrays: Mapping[str, Array],
    own: Collection[str],
    rank: int,
    workers: int,
    *,
    part: int | None = None,
) -> Share:
    """Worker `rank`'s share: its `own` arrays, and an equal stretch of the bytes of the rest."""
    builder = _Builder(f"part-{rank if part is None else part}")
    common = sorted(name for name in arrays if name not in own)
    total = sum(arrays[name].data.size for name in common)
    low, high = total * rank // workers, total * (rank + 1) // workers
    start = 0
    for name in common:
        size = arrays[name].data.size
        first, last = max(low - start, 0), min(high - start, size)
        if first < last or (size == 0 and rank == 0):
            builder.add(name, arrays[name], slice(first, last), None)
        start += size
    for name in sorted(name for name in arrays if name in own):
        builder.add(name, arrays[name], slice(None), rank)
    return builder.finish()


def merge(shares: list[list[Entry]]) -> list[Entry]:
    """Joins the entries of all shares, given in rank order, into one for each array."""
    firsts: dict[tuple[str, int | None], Entry] = {}
    pieces: dict[tuple[str, int | None], list[Piece]] = {}
    for entries in shares:
        for entry in entries:
            key = entry.name, entry.worker
            firsts.setdefault(key, entry)
            pieces.setdefault(key, []).extend(entry.pieces)
    return [Entry(**{**vars(e), "pieces": tuple(pieces[key])}) for key, e in firsts.items()]


class _Builder:
    def __init__(self, part: str) -> None:
        self._share = Share(part)
        self._packs: list[list[np.ndarray]] = []
        self._filled = _PACKED_BLOCK

    def add(self, name: str, array: Array, span: slice, worker: int | None) -> None:
        data = array.data[span]
        starts = range(0, data.size, _LARGEST_BLOCK)
        pieces = tuple(self._place(data[start : start + _LARGEST_BLOCK]) for start in starts)
        self._share.placed.append((name, array, pieces, worker))

    def _place(self, data: np.ndarray) -> Piece:
        if data.size >= _SMALL:
            block = f"large{len(self._share.blocks)}"
            self._share.blocks[block] = Block([data])
            return Piece(self._share.part, block, 0, data.size)
        if self._filled >= _PACKED_BLOCK:
            self._packs.append([])
            self._filled = 0
        piece = Piece(self._share.part, f"packed{len(self._packs) - 1}", self._filled, data.size)
        padding = np.zeros(-data.size % _ALIGNMENT, np.uint8)
        self._packs[-1] += [data, padding]
        self._filled += data.size + padding.size
        return piece

    def finish(self) -> Share:
        for number, pack in enumerate(self._packs):
            self._share.blocks[f"packed{number}"] = Block(pack)
        return self._share
