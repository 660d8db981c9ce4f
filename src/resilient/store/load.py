"""Reading checkpoints, with every checksum verified."""

import heapq
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resilient.errors import CheckpointError, DamagedCheckpointError
from resilient.log import listing, log
from resilient.store import directory as run_directory
from resilient.store import manifest as manifests
from resilient.store.arrays import OBJECT, Array, Role
from resilient.store.manifest import Entry, Manifest, block_file

_MOST_MAPS = 256


def load(
    directory: str | os.PathLike[str], step: int | None = None, *, worker: int = 0
) -> dict[str, np.ndarray]:
    """Reads a checkpoint's arrays by name, with no cluster and no TensorFlow.

    Args:
        directory: A run directory.
        step: The checkpoint's step. By default, the newest that is whole.
        worker: Whose values to give for arrays that differ between workers.
    """
    path = run_directory.resolve(directory)
    found = run_directory.checkpoints(path)
    problems = []
    for checkpoint in found:
        if step not in (None, checkpoint.step):
            continue
        try:
            manifest = checkpoint.manifest()
            if worker not in range(manifest.workers):
                raise CheckpointError(
                    f"{checkpoint.path} has workers 0 to {manifest.workers - 1}, not {worker!r}."
                )
            arrays = read_arrays(checkpoint.path, manifest, manifest.entries_of(worker))
        except DamagedCheckpointError as error:
            log.warning("Passing over %s: %s", checkpoint.path, error)
            problems.append(f"{checkpoint.path.name}: {error}")
            continue
        return dict(leaf for name, array in arrays.items() for leaf in _leaves(name, array.value()))
    if problems:
        raise CheckpointError(f"No usable checkpoint in {path}:{listing(problems)}")
    if found:
        steps = sorted({checkpoint.step for checkpoint in found})
        raise CheckpointError(f"{path} has no checkpoint of step {step!r}. It has steps {steps}.")
    raise CheckpointError(f"{path} holds no checkpoint. Give the directory that the run was given.")


def _leaves(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{name}/{key}", item)
    elif value is not None:
        yield name, np.array(value)


def read_arrays(folder: Path, manifest: Manifest, entries: Sequence[Entry]) -> dict[str, Array]:
    """Reads `entries` of the checkpoint in `folder`, or raises `DamagedCheckpointError`.

    The arrays lie in the mapped files, so copy any that must outlast the checkpoint.
    """
    _verify_files(folder, manifest)
    needed = {block_file(piece.part, piece.block) for entry in entries for piece in entry.pieces}
    # Each map holds a descriptor, of which a process may have only about a thousand.
    mapped = set(heapq.nlargest(_MOST_MAPS, needed, key=manifest.files.__getitem__))
    blocks = {
        n: _map(folder / n) if n in mapped else np.fromfile(folder / n, np.uint8) for n in needed
    }
    return {entry.name: _assemble(entry, blocks) for entry in entries}


def _map(path: Path) -> np.ndarray:
    with open(path, "rb") as file:
        try:
            # Populating reads the file in one sweep, which matters on a network file system.
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            return np.frombuffer(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ), np.uint8)
        except (OSError, ValueError):  # Some file systems can't map.
            return np.fromfile(file, np.uint8)


def _verify_files(folder: Path, manifest: Manifest) -> None:
    root = folder.resolve()
    for name, size in manifest.files.items():
        path = root / name
        if not path.is_file():
            raise DamagedCheckpointError(f"{name} is missing")
        if not path.resolve().is_relative_to(root):
            raise DamagedCheckpointError(f"{name} is a link to outside the checkpoint")
        if path.stat().st_size != size:
            raise DamagedCheckpointError(f"{name} has {path.stat().st_size} bytes, not {size}")


def _assemble(entry: Entry, blocks: dict[str, np.ndarray]) -> Array:
    try:
        chunks = [
            blocks[block_file(p.part, p.block)][p.offset : p.offset + p.size] for p in entry.pieces
        ]
        data = chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, np.uint8), *chunks])
        array = Array(entry.dtype, entry.shape, data, Role(entry.role))
        fits = entry.dtype == OBJECT or (
            math.prod(entry.shape) * np.dtype(entry.dtype).itemsize == data.size
        )
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(f"{manifests.FILE} misdescribes {entry.name}") from error
    if not fits or array.checksum != entry.checksum:
        raise DamagedCheckpointError(f"the checksum of {entry.name} is wrong")
    return array
