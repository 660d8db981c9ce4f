"""`follow()`: an evaluator's view of a run. It only reads, and takes no part in agreement."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resilient import journal
from resilient.errors import CheckpointError, ConfigError, DamagedCheckpointError
from resilient.log import log
from resilient.loop.options import is_number
from resilient.runtime.state import State
from resilient.runtime.walk import walk
from resilient.store import directory as run_directory
from resilient.store.arrays import Snapshot
from resilient.store.directory import Checkpoint
from resilient.store.load import read_arrays

_POLL = 0.5
# What Keras adds to a model in `compile` and its first step. An evaluator's may not have it yet.
_OF_TRAINING = re.compile(r"/(optimizer|compile_metrics|compile_loss|loss_tracker)/")


def follow(
    directory: str | os.PathLike[str], state: Mapping[str, Any], *, timeout: float = 7200.0
) -> Iterator[int]:
    """Restores each new checkpoint into `state` and yields its step, until the run has finished.

    Checkpoints that are overtaken while the caller is busy are left out.

    Args:
        directory: A run directory, which need not exist yet.
        state: The entries of the run's state to restore, such as `{"model": model}`.
        timeout: The seconds to wait for a new checkpoint before raising an error.
    """
    if not is_number(timeout, 1e-9):
        raise ConfigError(f"timeout must be seconds above 0, not {timeout!r}.")
    return _follow(run_directory.resolve(directory), State(state), state, timeout)


def _follow(
    directory: Path, state: State, entries: Mapping[str, Any], timeout: float
) -> Iterator[int]:
    last: Checkpoint | None = None
    unreadable: set[Checkpoint] = set()
    limit = time.monotonic() + timeout
    try:
        while True:
            finished = _has_finished(directory)  # asked first, or the last save could be missed
            newer = [c for c in run_directory.checkpoints(directory) if not last or c > last]
            for checkpoint in newer:
                try:
                    snapshot = _read(checkpoint, entries)
                except (DamagedCheckpointError, FileNotFoundError) as error:  # or just pruned
                    if checkpoint not in unreadable:
                        log.warning("Passing over %s: %s", checkpoint.path, error)
                    unreadable.add(checkpoint)
                    continue
                state.restore(snapshot, {})
                del snapshot
                last = checkpoint
                yield checkpoint.step
                limit = time.monotonic() + timeout
                break
            else:
                if finished and last and not newer:
                    return
                if time.monotonic() > limit:
                    raise CheckpointError(
                        f"No new usable checkpoint came to {directory} in {timeout:g} s. Check "
                        "that the training runs and saves there, or raise follow(timeout=...)."
                    )
                time.sleep(_POLL)
    finally:
        state.close(trained=False)


def _has_finished(directory: Path) -> bool:
    events = [event for event in journal.read(directory) if event["event"] in ("start", "exit")]
    return bool(events) and events[-1].get("reason") == "finished"


def _read(checkpoint: Checkpoint, entries: Mapping[str, Any]) -> Snapshot:
    manifest = checkpoint.manifest()
    found = walk(entries)
    below = tuple(key + mark for key in entries for mark in "/@")
    optimizers = tuple(f"{name}/" for name in found.optimizers)  # A restore builds these.

    def wanted(name: str) -> bool:
        if name in entries or name in found.variables or name.startswith(optimizers):
            return True
        return name.startswith(below) and not _OF_TRAINING.search(name)

    chosen = [entry for entry in manifest.entries_of(0) if wanted(entry.name)]
    return Snapshot(manifest.step, read_arrays(checkpoint.path, manifest, chosen), manifest.notes)
