"""Which worker writes which bytes, and in which file.

Arrays are cut into the chunks of a Zarr array, so that Orbax can read them where they lie.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from resilient.store.arrays import OBJECT, Array
from resilient.store.manifest import Entry, Piece

_CHUNK_BYTES = 4 << 20
_OBJECT_CHUNK_BYTES = 4 << 30  # Arrays inside an object must stay in one piece.
# A file is one request to a bucket, and a copy in memory until that ends.
_SMALLEST_FILE, _LARGEST_FILE = 4 << 20, 128 << 20
_FILES = 64
_ALIGNMENT = 16  # so that an array can be used where it was read
_ZEROS = np.zeros(_CHUNK_BYTES, np.uint8)


class Grid(NamedTuple):
    """How an array is cut. Each chunk is one stretch of its bytes."""

    chunk: tuple[int, ...]  # the shape
    chunk_bytes: int
    keys: tuple[str, ...]  # Zarr's name for each chunk
    sizes: tuple[int, ...]  # Zarr wants one that is short of `chunk_bytes` padded.


@functools.lru_cache(maxsize=4096)
def grid(shape: tuple[int, ...], size: int, most: int = _CHUNK_BYTES) -> Grid:
    """Cuts an array of `size` bytes along the first axis whose slices fit in `most` bytes."""
    if size == 0:
        return Grid(tuple(max(length, 1) for length in shape), 0, (), ())
    if size <= most:
        return Grid(shape, size, (".".join("0" * len(shape)) or "0",), (size,))
    axis = next(a for a in range(len(shape)) if size // math.prod(shape[: a + 1]) <= most)
    length, slice_bytes = shape[axis], size // math.prod(shape[: axis + 1])
    counts = itertools.count(math.ceil(length / (most // slice_bytes)))
    heights = (math.ceil(length / count) for count in counts)
    height = next(h for h in heights if -length % h <= length / 100)  # at most 1% of padding
    row = [min(height, length - start) * slice_bytes for start in range(0, length, height)]
    places = itertools.product(*map(range, shape[:axis]), range(len(row)))
    keys = tuple(".".join(map(str, place)) + ".0" * (len(shape) - axis - 1) for place in places)
    chunk = (1,) * axis + (height, *shape[axis + 1 :])
    return Grid(chunk, height * slice_bytes, keys, tuple(row) * math.prod(shape[:axis]))


def grid_of(dtype: str, shape: tuple[int, ...], size: int) -> Grid:
    return grid((size,), size, _OBJECT_CHUNK_BYTES) if dtype == OBJECT else grid(shape, size)


class Layout:
    """The places of some arrays. Every worker works out the same from the same shapes."""

    def __init__(
        self, arrays: Mapping[str, Array], writers: range, label: str, worker: int | None = None
    ) -> None:
        """The `writers` share the bytes evenly. `label` begins the files' names, and `worker` is
        the one whose own values these are."""
        self.arrays = arrays
        self.worker = worker
        self.pieces: dict[str, tuple[Piece, ...]] = {}
        self.sizes: dict[str, int] = {}  # of the files
        self._contents: dict[int, dict[str, list[np.ndarray]]] = {rank: {} for rank in writers}
        total = sum(array.data.size for array in arrays.values())
        full = min(max(total // _FILES, _SMALLEST_FILE), _LARGEST_FILE)
        file, writer, placed = "", -1, 0
        for name in sorted(arrays):
            array, pieces, start = arrays[name], [], 0
            cut = grid_of(array.dtype, array.shape, array.data.size)
            for size in cut.sizes:
                rank = writers[(placed + size // 2) * len(writers) // total]
                if rank != writer or self.sizes[file] >= full:
                    writer = rank
                    file = f"ocdbt.process_{rank}/d/{label}{len(self._contents[rank])}"
                    self.sizes[file], self._contents[rank][file] = 0, []
                chunks, gap = self._contents[rank][file], -self.sizes[file] % _ALIGNMENT
                if gap:
                    chunks.append(_ZEROS[:gap])
                pieces.append(Piece(file, self.sizes[file] + gap, size))
                chunks.append(array.data[start : start + size])
                if size < cut.chunk_bytes:
                    chunks.append(_ZEROS[: cut.chunk_bytes - size])
                self.sizes[file] += gap + cut.chunk_bytes
                start += size
                placed += size
            self.pieces[name] = tuple(pieces)

    def files_of(self, writer: int) -> dict[str, list[np.ndarray]]:
        """The chunks of each file. They are the arrays' own memory."""
        return self._contents[writer]

    def entries(self, *, checksums: bool = True) -> list[Entry]:
        return [
            Entry(
                name,
                array.dtype,
                array.shape,
                array.role,
                array.checksum if checksums else "",
                self.pieces[name],
                self.worker,
            )
            for name, array in self.arrays.items()
        ]
