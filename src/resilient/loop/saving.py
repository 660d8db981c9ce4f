"""Writing one checkpoint, with all workers taking part."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from resilient import hooks
from resilient.errors import CheckpointError, ConfigError
from resilient.loop.group import Group
from resilient.store import layout
from resilient.store.arrays import Snapshot
from resilient.store.attempt import Attempt
from resilient.store.manifest import Entry, Manifest

# Smaller arrays cost little to check first, and are the likeliest to drift.
_TRUSTED_BYTES = 1 << 14


def save(
    group: Group, attempt: Attempt, snapshot: Snapshot, kind: str, drifting: set[str]
) -> list[str]:
    """Returns once the checkpoint is committed. Gives the arrays that differ between workers.

    Large arrays that weren't `drifting` before are taken to be equal, so that their checksums can
    be worked out during the write. If one turns out to differ, the save is done again.
    """
    hooks.observer.reached("save", snapshot.step)
    trusted = {n for n, a in snapshot.arrays.items() if a.data.size >= _TRUSTED_BYTES} - drifting
    own = _save(group, attempt, snapshot, kind, trusted, drifting)
    if own is None:
        own = _save(group, attempt, snapshot, kind, set(), drifting)
    assert own is not None
    return own


def _save(
    group: Group,
    attempt: Attempt,
    snapshot: Snapshot,
    kind: str,
    trusted: set[str],
    drifting: set[str],
) -> list[str] | None:
    step, arrays = snapshot.step, snapshot.arrays
    marks = {
        n: f"{a.dtype}{a.shape}{a.data.size}" if n in trusted else a.fingerprint
        for n, a in arrays.items()
    }
    own: list[str] = group.exchange("save", [step, snapshot.notes["position"], marks], _plan)
    drifting.update(own)  # now, in case this save is cut short and a rescue follows
    share = layout.share(arrays, set(own), group.rank, group.size)
    hooks.observer.reached("write", step)

    def commit(shares: list[Any]) -> bool:
        if any(checksums != shares[0][2] for *_, checksums in shares):
            shutil.rmtree(draft)
            return False
        entries = layout.merge([[Entry.from_json(e) for e in each] for each, *_ in shares])
        files = {name: size for _, written, _ in shares for name, size in written.items()}
        manifest = Manifest(step, group.size, kind, time.time(), entries, files, snapshot.notes)
        attempt.commit(draft, manifest)
        return True

    def describe() -> tuple[list[Any], list[str]]:
        checksums = [arrays[name].checksum for name in sorted(trusted - set(own))]
        return [vars(entry) for entry in share.entries], checksums

    draft = attempt.folder / f"step-{step}"
    try:
        attempt.draft(draft.name)
        # A periodic save has no deadline, so it leaves the cores to training.
        urgent = kind != "periodic"
        with ThreadPoolExecutor(1) as helper:
            early = helper.submit(describe) if urgent else None
            written = parts().write(draft / share.part, share.blocks, urgent=urgent)
        hooks.observer.reached("written", step)
        entries, checksums = early.result() if early else describe()
        return own if group.exchange("save", [entries, written, checksums], commit) else None
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise CheckpointError(
            f"Step {step} could not be saved in {attempt.directory}: {_cause(error)}\nEarlier "
            "checkpoints are whole. Free some space or mend the file system, then start again."
        ) from error


def parts() -> Any:
    """The module that writes with Orbax. A resume needs none of it, so it is imported late."""
    from resilient.store import parts

    return parts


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
