"""Writing one checkpoint, with all workers taking part."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from resilient import hooks
from resilient.errors import CheckpointError, ConfigError, OutageError, RefusedError
from resilient.loop.group import Group
from resilient.store import manifest as manifests
from resilient.store import threads
from resilient.store.arrays import Snapshot
from resilient.store.attempt import Attempt
from resilient.store.layout import Layout
from resilient.store.manifest import Entry, Manifest
from resilient.store.run import Checkpoint
from resilient.store.write import Draft, NameTaken

# Smaller arrays cost little to check first, and are the likeliest to drift.
_TRUSTED_BYTES = 1 << 14
_TRIES = 3


class _Differs(Exception):
    """An array that was taken to be equal on all workers is not."""


# What ends a try on all workers alike. If there are several, the first in this order counts.
_SETBACKS = {kind.__name__: kind for kind in (RefusedError, OutageError, NameTaken, _Differs)}


class Saved(NamedTuple):
    own: list[str]  # the arrays that differ between workers
    checkpoint: Checkpoint | None  # on the leader


def save(
    group: Group, attempt: Attempt, snapshot: Snapshot, kind: str, drifting: set[str]
) -> Saved:
    """Returns once the checkpoint is committed, or raises the same on every worker.

    Large arrays that weren't `drifting` before are taken to be equal, so that their checksums can
    be worked out during the write. If one turns out to differ, the save is done again.
    """
    hooks.observer.reached("save", snapshot.step)
    trusted = {n for n, a in snapshot.arrays.items() if a.data.size >= _TRUSTED_BYTES} - drifting
    for _ in range(_TRIES):
        try:
            return _Try(group, attempt, snapshot, kind).run(trusted, drifting)
        except (_Differs, NameTaken) as error:
            trusted, cause = set(), str(error)
        except RefusedError as error:
            cause = str(error)
            break
    raise CheckpointError(
        f"Step {snapshot.step} could not be saved in {attempt.objects}. {cause}.\nEarlier "
        "checkpoints are whole. Free some space or mend the storage, then start again."
    )


class _Try:
    def __init__(self, group: Group, attempt: Attempt, snapshot: Snapshot, kind: str) -> None:
        self._group = group
        self._attempt = attempt
        self._snapshot = snapshot
        self._kind = kind
        self._draft: Draft | None = None
        self._committed: Checkpoint | None = None

    def run(self, trusted: set[str], drifting: set[str]) -> Saved:
        group, step, arrays = self._group, self._snapshot.step, self._snapshot.arrays
        claim = None if group.rank else threads.start(lambda: Draft.claim(self._attempt, step))
        marks = {
            n: f"{a.dtype}{a.shape}{a.data.size}" if n in trusted else a.fingerprint
            for n, a in arrays.items()
        }
        mine = [step, self._snapshot.notes["position"], marks]
        own, revision, token = self._together(lambda: mine, lambda all_: self._begin(all_, claim))
        drifting.update(own)  # now, in case this save is cut short and a rescue follows
        draft = self._draft or Draft(self._attempt, step, revision, token)
        shared = dict(arrays)
        apart = {name: shared.pop(name) for name in own if name in shared}
        common, mine_only = (
            draft.lay_out(shared, range(group.size)),
            draft.lay_out_own(apart, group.rank),
        )
        hooks.observer.reached("write", step)
        self._together(
            lambda: self._write(draft, common, mine_only),
            lambda reports: self._commit(draft, common, reports),
        )
        return Saved(own, self._committed)

    def _together(self, work: Callable[[], Any], decide: Callable[[list[Any]], Any]) -> Any:
        """An exchange in which a setback, on any worker or in the decision, is raised on all."""

        def lead(outcomes: list[Any]) -> Any:
            failed = [each for kind in _SETBACKS for each in outcomes if each[0] == kind]
            if failed:
                outcome = failed[0]
            else:
                outcome = _outcome(lambda: decide([value for _, value in outcomes]))
            kinds = {each[0] for each in [*failed, outcome]}
            # A call that was given up may still land, so an outage's draft is left for a prune.
            if self._draft and outcome[0] and OutageError.__name__ not in kinds:
                with contextlib.suppress(OutageError, RefusedError):
                    self._draft.discard()
            return outcome

        setback, value = self._group.exchange("save", _outcome(work), lead)
        if setback:
            raise _SETBACKS[setback](value)
        return value

    def _begin(self, workers: list[Any], claim: Future[Draft] | None) -> list[Any]:
        assert claim
        self._draft = claim.result()
        return [_plan(workers), self._draft.folder.revision, self._draft.token]

    def _write(self, draft: Draft, common: Layout, own: Layout) -> dict[str, Any]:
        rank, arrays = self._group.rank, self._snapshot.arrays
        # A periodic save has no deadline, so it leaves the cores to training.
        urgent = self._kind != "periodic"
        writing = threads.start(lambda: draft.write([common, own], rank, urgent=urgent))
        try:
            if not urgent:
                writing.result()
            if rank == 0:
                draft.write_index(common.entries(checksums=False) + own.entries(), arrays)
            checksums = "".join(common.arrays[name].checksum for name in common.pieces)
        finally:
            writing.exception()  # No write may outlast the report of a failure.
        writing.result()
        hooks.observer.reached("written", self._snapshot.step)
        return {
            "common": manifests.checksum(checksums.encode()),
            "entries": [entry._asdict() for entry in own.entries()],
            "files": own.sizes,
        }

    def _commit(self, draft: Draft, common: Layout, reports: list[Any]) -> None:
        if len({report["common"] for report in reports}) > 1:
            raise _Differs("The state changed while it was saved")
        entries, files, snapshot = common.entries(), dict(common.sizes), self._snapshot
        for report in reports:
            entries += map(Entry.from_json, report["entries"])
            files |= report["files"]
        self._committed = draft.commit(
            Manifest(
                snapshot.step, len(reports), self._kind, time.time(), entries, files, snapshot.notes
            )
        )


def _outcome(action: Callable[[], Any]) -> list[Any]:
    """The name of a setback and its message, or None and the result."""
    try:
        return [None, action()]
    except tuple(_SETBACKS.values()) as error:
        return [type(error).__name__, str(error)]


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
