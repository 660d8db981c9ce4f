"""Choosing one checkpoint that every worker can read."""

import contextlib
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from resilient import hooks
from resilient.errors import CheckpointError, DamagedCheckpointError
from resilient.log import listing, log
from resilient.loop.group import Group
from resilient.loop.resizing import read_resized
from resilient.store import manifest as manifests
from resilient.store import run
from resilient.store.arrays import Array, Snapshot
from resilient.store.attempt import VISIBLE_SECONDS
from resilient.store.manifest import Manifest
from resilient.store.objects import Objects
from resilient.store.read import check_files, fetch
from resilient.store.run import Checkpoint


class Found(NamedTuple):
    checkpoint: Checkpoint
    manifest: Manifest
    snapshot: Snapshot


def newest_usable(group: Group, directory: Objects) -> Found | None:
    """This worker's part of the newest checkpoint that is whole. None if there never was one."""
    mine = {(c.step, c.revision): c for c in run.checkpoints(directory)}
    listed = group.exchange("main", [*mine], lambda all_: sorted({(*c,) for s in all_ for c in s}))
    damaged: dict[Checkpoint, str] = {}
    for step, revision in reversed(listed):
        hooks.observer.reached("restore", step)
        unseen = Checkpoint(step, revision, directory)
        checkpoint = _await_visible(group, mine.get((step, revision), unseen))
        found, problem = None, None
        try:
            found = _read(checkpoint, group)
        except DamagedCheckpointError as error:
            problem = str(error)
        problem = group.exchange("main", problem, _first)
        if problem is None:
            for bad in damaged if group.rank == 0 else ():
                run.set_aside(bad)
                log.warning("%s is marked as damaged, and is yours to remove.", bad)
            return found
        log.warning("%s is damaged, so the one before is tried: %s.", checkpoint, problem)
        damaged[checkpoint] = problem
    if damaged:
        problems = [f"{checkpoint.name}: {why}" for checkpoint, why in damaged.items()]
        raise CheckpointError(
            f"{directory} has checkpoints, but none is usable:{listing(problems)}\nPut a good "
            "copy back, or move them away to start from scratch."
        )
    return None


def last_saved(
    directory: Objects, names: Collection[str], rank: int, size: int, *, rescues: bool
) -> tuple[dict[str, Array], int]:
    """A worker's values of `names` in the newest checkpoint that gives them, and its step."""
    for checkpoint in run.checkpoints(directory) if names else ():
        with contextlib.suppress(DamagedCheckpointError):
            manifest = checkpoint.manifest()
            if manifest.workers == size and (rescues or manifest.kind != "rescue"):
                entries = [entry for entry in manifest.entries_of(rank) if entry.name in names]
                return fetch(checkpoint, entries), manifest.step
    return {}, 0


def head_start(group: Group, directory: Objects, streams: Collection[str]) -> dict[str, Array]:
    """The streams' last saved iterators, if all workers have those of one step."""
    if not streams:
        return {}
    arrays, step = last_saved(directory, streams, group.rank, group.size, rescues=False)
    return arrays if group.exchange("main", step, lambda steps: len(set(steps)) == 1) else {}


def _first(problems: list[Any]) -> Any:
    return next(filter(None, problems), None)


def _await_visible(group: Group, checkpoint: Checkpoint) -> Checkpoint:
    """A mount may show files to one host later than to another, which is no damage."""
    seen = sorted(checkpoint.files - {run.DRAFT})
    digest = manifests.checksum(repr(seen).encode())
    if group.exchange("main", digest, lambda digests: len(set(digests)) == 1):
        return checkpoint
    wanted = set(group.exchange("main", seen, lambda all_: sorted(set().union(*all_))))
    wanted = {f for f in wanted if f == manifests.FILE or manifests.OUR_FILE.fullmatch(f)}
    limit = time.monotonic() + VISIBLE_SECONDS
    while not wanted <= checkpoint.files:
        if time.monotonic() > limit:
            raise CheckpointError(
                f"Worker {group.rank} can't see all of {checkpoint}, though another worker can. "
                "Check the shared file system and how long it caches folders, then start again."
            )
        time.sleep(0.05)
        listed = run.folders(checkpoint.objects, checkpoint.step)
        checkpoint = next((folder for folder in listed if folder == checkpoint), checkpoint)
    return checkpoint


def _read(checkpoint: Checkpoint, group: Group) -> Found:
    manifest = checkpoint.manifest()
    if group.rank == 0:
        check_files(checkpoint, manifest)
    if manifest.workers == group.size:
        arrays = fetch(checkpoint, manifest.entries_of(group.rank))
    else:
        arrays = read_resized(checkpoint, manifest, group.rank, group.size)
    return Found(checkpoint, manifest, Snapshot(manifest.step, arrays, manifest.notes))
