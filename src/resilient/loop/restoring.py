"""Choosing one checkpoint that every worker can read."""

import time
from pathlib import Path
from typing import Any

from resilient import hooks
from resilient.errors import CheckpointError, DamagedCheckpointError
from resilient.log import listing, log
from resilient.loop.group import Group
from resilient.store import directory as run_directory
from resilient.store.arrays import Snapshot
from resilient.store.attempt import VISIBLE_SECONDS
from resilient.store.directory import Checkpoint
from resilient.store.load import read_arrays


def newest_usable(group: Group, directory: Path) -> Snapshot | None:
    """This worker's part of the newest checkpoint that is whole. None if there never was one."""
    mine = [(c.step, c.revision) for c in run_directory.checkpoints(directory)]
    listed = group.exchange("main", mine, lambda seen: sorted({tuple(c) for s in seen for c in s}))
    damaged: dict[Checkpoint, str] = {}
    for step, revision in reversed(listed):
        checkpoint = Checkpoint.at(directory, step, revision)
        hooks.observer.reached("restore", step)
        snapshot, problem = None, None
        try:
            _await_visible(checkpoint, group.rank)
            snapshot = _read(checkpoint, group)
        except DamagedCheckpointError as error:
            problem = str(error)
        problem = group.exchange("main", problem, _first)
        if problem is None:
            if group.rank == 0:
                for bad in damaged:
                    log.warning("%s is kept as %s.", bad.path, run_directory.set_aside(bad).name)
            return snapshot
        log.warning("%s is damaged, so the one before is tried: %s.", checkpoint.path, problem)
        damaged[checkpoint] = problem
    if damaged:
        problems = [f"{checkpoint.path.name}: {why}" for checkpoint, why in damaged.items()]
        raise CheckpointError(
            f"{directory} has checkpoints, but none is usable:{listing(problems)}\nPut a good "
            "copy back, or move them away to start from scratch."
        )
    return None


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


def _read(checkpoint: Checkpoint, group: Group) -> Snapshot:
    manifest = checkpoint.manifest()
    if manifest.workers != group.size:
        raise CheckpointError(f"{checkpoint.path} needs {manifest.workers} workers.")
    entries = [entry for entry in manifest.arrays if entry.worker in (None, group.rank)]
    arrays = read_arrays(checkpoint.path, manifest, entries)
    named = {entry.name: array for entry, array in zip(entries, arrays, strict=True)}
    return Snapshot(manifest.step, named, manifest.notes)
