"""Choosing one checkpoint that every worker can read."""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from resilient import hooks
from resilient.errors import CheckpointError, DamagedCheckpointError
from resilient.log import listing, log
from resilient.loop.group import Group
from resilient.loop.resizing import read_resized
from resilient.store import directory as run_directory
from resilient.store.arrays import Array, Snapshot
from resilient.store.attempt import VISIBLE_SECONDS
from resilient.store.directory import Checkpoint
from resilient.store.load import read_arrays
from resilient.store.manifest import Manifest


def newest_usable(group: Group, directory: Path) -> tuple[Snapshot, Manifest] | None:
    """This worker's part of the newest checkpoint that is whole. None if there never was one."""
    mine = [(c.step, c.revision) for c in run_directory.checkpoints(directory)]
    listed = group.exchange("main", mine, lambda seen: sorted({tuple(c) for s in seen for c in s}))
    damaged: dict[Checkpoint, str] = {}
    for step, revision in reversed(listed):
        checkpoint = Checkpoint.at(directory, step, revision)
        hooks.observer.reached("restore", step)
        found, problem = None, None
        try:
            _await_visible(checkpoint, group.rank)
            found = _read(checkpoint, group)
        except DamagedCheckpointError as error:
            problem = str(error)
        problem = group.exchange("main", problem, _first)
        if problem is None:
            if group.rank == 0:
                for bad in damaged:
                    log.warning("%s is kept as %s.", bad.path, run_directory.set_aside(bad).name)
            return found
        log.warning("%s is damaged, so the one before is tried: %s.", checkpoint.path, problem)
        damaged[checkpoint] = problem
    if damaged:
        problems = [f"{checkpoint.path.name}: {why}" for checkpoint, why in damaged.items()]
        raise CheckpointError(
            f"{directory} has checkpoints, but none is usable:{listing(problems)}\nPut a good "
            "copy back, or move them away to start from scratch."
        )
    return None


def last_saved(
    directory: Path, names: Collection[str], rank: int, size: int, *, rescues: bool
) -> tuple[dict[str, Array], int]:
    """A worker's values of `names` in the newest checkpoint that gives them, and its step."""
    for checkpoint in run_directory.checkpoints(directory) if names else ():
        with contextlib.suppress(CheckpointError):
            manifest = checkpoint.manifest()
            if manifest.workers == size and (rescues or manifest.kind != "rescue"):
                entries = [entry for entry in manifest.entries_of(rank) if entry.name in names]
                return read_arrays(checkpoint.path, manifest, entries), manifest.step
    return {}, 0


def head_start(group: Group, directory: Path, streams: Collection[str]) -> dict[str, Array]:
    """The streams' last saved iterators, if all workers have those of one step."""
    if not streams:
        return {}
    arrays, step = last_saved(directory, streams, group.rank, group.size, rescues=False)
    return arrays if group.exchange("main", step, lambda steps: len(set(steps)) == 1) else {}


def _first(problems: list[Any]) -> Any:
    return next(filter(None, problems), None)


def _await_visible(checkpoint: Checkpoint, rank: int) -> None:
    """A network file system may show a folder to one host later than to another."""
    limit = time.monotonic() + VISIBLE_SECONDS
    while not checkpoint.path.exists():
        if time.monotonic() > limit:
            raise CheckpointError(
                f"Worker {rank} can't see {checkpoint.path}, though another worker can. Check the "
                "shared file system, then start again."
            )
        time.sleep(0.05)


def _read(checkpoint: Checkpoint, group: Group) -> tuple[Snapshot, Manifest]:
    manifest = checkpoint.manifest()
    if manifest.workers == group.size:
        arrays = read_arrays(checkpoint.path, manifest, manifest.entries_of(group.rank))
    else:
        arrays = read_resized(checkpoint.path, manifest, group.rank, group.size)
    return Snapshot(manifest.step, arrays, manifest.notes), manifest
