"""`follow()`: an evaluator's view of a run. It only reads, and takes no part in agreement."""

import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from resilient.engine.options import is_number
from resilient.errors import CheckpointError, ConfigError
from resilient.log import warn_once
from resilient.reading import read_part
from resilient.runtime.state import LiveState
from resilient.store import journal, story
from resilient.store import run as run_directory
from resilient.store.objects import Objects
from resilient.store.read import newest
from resilient.store.run import Checkpoint

_FIRST_POLL, _SLOWEST_POLL = 0.5, 5.0  # A bucket charges for every look.


def follow(
    directory: str | os.PathLike[str], state: Mapping[str, Any], *, timeout: float = 7200.0
) -> Iterator[int]:
    """Restores each new checkpoint into `state` and yields its step, until the run has finished.

    Checkpoints that are overtaken while the caller is busy are left out.

    Args:
        directory: A run directory or its URL, which need not exist yet.
        state: The entries of the run's state to restore, such as `{"model": model}`.
        timeout: The seconds to wait for a new checkpoint before raising an error.
    """
    if not is_number(timeout, 1e-9):
        raise ConfigError(f"timeout must be seconds above 0, not {timeout!r}.")
    # An outage of the storage is waited out like any other gap between checkpoints.
    objects = run_directory.resolve(directory).with_patience(lambda: timeout)
    return _follow(objects, LiveState(state), state, timeout)


def _follow(
    directory: Objects, state: LiveState, entries: Mapping[str, Any], timeout: float
) -> Iterator[int]:
    last: Checkpoint | None = None
    damaged: dict[Checkpoint, str] = {}
    limit = time.monotonic() + timeout
    try:
        while True:
            finished = _has_finished(directory)  # asked first, or the last save could be missed
            listed = run_directory.checkpoints(directory)
            if (
                last
                and listed
                and listed[0] < last
                and last in run_directory.rolled_back(directory)
            ):
                last = None
            newer = [c for c in listed if not last or c > last]
            # Only a warning, as an entry such as a layer without weights has nothing to restore.
            if found := newest(
                newer, lambda each: (each, read_part(each, entries, warn_once)), damaged
            ):
                last = found[0]
                state.restore(found[1], {})
                del found
                yield last.step
                limit = time.monotonic() + timeout
            elif finished and last and not newer:
                return
            elif time.monotonic() > limit:
                raise CheckpointError(
                    f"No new usable checkpoint came to {directory} in {timeout:g} s. Check "
                    "that the training runs and saves there, or raise follow(timeout=...)."
                )
            else:
                waited = timeout - (limit - time.monotonic())
                time.sleep(min(max(waited / 20, _FIRST_POLL), _SLOWEST_POLL))
    finally:
        state.close(trained=False)


def _has_finished(directory: Objects) -> bool:
    attempts = story.attempts(journal.read(directory, 2 * journal.PAGE_BYTES))
    return story.state(directory, attempts) in ("finished", "not finite")
