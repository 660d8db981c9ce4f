"""Writing one checkpoint, with all workers taking part."""

import re
import time
from typing import Any

from resilient import hooks
from resilient.errors import CheckpointError, ConfigError
from resilient.loop.group import Group
from resilient.store import layout, parts
from resilient.store.arrays import Snapshot
from resilient.store.attempt import Attempt
from resilient.store.manifest import Entry, Manifest


def save(group: Group, attempt: Attempt, snapshot: Snapshot, kind: str) -> list[str]:
    """Returns once the checkpoint is committed. Gives the arrays that differ between workers."""
    step = snapshot.step
    hooks.observer.reached("save", step)
    fingerprints = {name: array.fingerprint for name, array in snapshot.arrays.items()}
    own: list[str] = group.exchange("save", [step, snapshot.notes["position"], fingerprints], _plan)
    share = layout.share(snapshot.arrays, set(own), group.rank, group.size)
    hooks.observer.reached("write", step)

    def commit(shares: list[Any]) -> None:
        entries = layout.merge([[Entry.from_json(e) for e in each] for each, _ in shares])
        files = {name: size for _, written in shares for name, size in written.items()}
        manifest = Manifest(step, group.size, kind, time.time(), entries, files, snapshot.notes)
        attempt.commit(draft, manifest)

    draft = attempt.folder / f"step-{step}"
    try:
        attempt.draft(draft.name)
        written = parts.write(draft / share.part, share.blocks)
        hooks.observer.reached("written", step)
        group.exchange("save", [[vars(entry) for entry in share.entries], written], commit)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise CheckpointError(
            f"Step {step} could not be saved in {attempt.directory}: {_cause(error)}\nEarlier "
            "checkpoints are whole. Free some space or mend the file system, then start again."
        ) from error
    return own


def _cause(error: Exception) -> str:
    """TensorStore buries the system's message among paths and source lines."""
    found = re.search(r"OS error \d+: \w+ ([^\]]+)", str(error))
    return found[1] if found else f"{error!s:.500}"


def _plan(workers: list[Any]) -> list[str]:
    """Finds the arrays that each worker has to write for itself. Mirrored ones do drift apart."""
    step, position, first = workers[0]
    own = set()
    for rank, (other_step, other_position, other) in enumerate(workers):
        if (other_step, other_position) != (step, position):
            raise ConfigError(
                f"Workers 0 and {rank} are at different places in the training loop (step {step}, "
                f"{position}; step {other_step}, {other_position}). All workers must take the "
                "same number of steps."
            )
        own |= {name for name, _ in first.items() ^ other.items()}
    return sorted(own)
