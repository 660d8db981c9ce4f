"""Saving the held state after a failure, through the storage alone.

The first survivor to take a lease writes all of its copy, and commits. The others add only the
values in which theirs differs. If the writer dies too, they start again under the next lease.
"""

import contextlib
import json
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from resilient import hooks
from resilient.errors import OutageError, RefusedError
from resilient.loop.restoring import last_saved
from resilient.store import manifest as manifests
from resilient.store import run, threads
from resilient.store.arrays import Array, Role, Snapshot
from resilient.store.attempt import Attempt
from resilient.store.layout import Layout
from resilient.store.lease import Lease, Pace
from resilient.store.manifest import Entry, Manifest
from resilient.store.run import Checkpoint
from resilient.store.write import Draft

_ARRIVAL_SECONDS = 0.5  # Survivors learn of a failure within about 0.2 s of each other.
_SHARE_SECONDS = 3.0
_POLL = 0.02
# A writer that is wrongly given up does no harm, as the next one has a folder of its own.
_PACE = Pace(beat=1.0, watch=5.0, silence=5.0)


class Rescued(NamedTuple):
    checkpoint: Checkpoint
    manifest: Manifest


class Rescue:
    def __init__(
        self, attempt: Attempt, held: Snapshot, drifting: Collection[str], rank: int, size: int
    ) -> None:
        """`drifting` names the arrays that differed between workers when last compared."""
        self._attempt, self._objects = attempt, attempt.objects
        self._step, self._notes = held.step, held.notes
        self._arrays = held.arrays | held.common
        self._drifting = (set(drifting) & self._arrays.keys()) - held.common.keys()
        self._unchecked = {
            n for n, a in held.arrays.items() if a.role is Role.LOCAL
        } - held.common.keys()
        self._rank, self._size = rank, size
        self._began = time.monotonic()

    def run(self, limit: float) -> Rescued | None:
        """Returns when the state is as safe as it can be. Only the writer gives a result."""
        if not self._is_worth_saving():
            return None
        for number in range(self._size):
            folder = f"{self._attempt.folder}/rescue-{number}"
            lease = Lease(self._objects, folder, _PACE)
            if lease.take():
                try:
                    return self._write_or_discard(folder)
                finally:
                    lease.release(1)
            self._add_own(folder)
            while lease.is_live() and time.monotonic() < self._began + limit:
                time.sleep(_POLL)
            if self._objects.list(f"{folder}/done") or not self._attempt.is_current():
                break
        return None

    def _is_worth_saving(self) -> bool:
        newest = run.checkpoints(self._objects)[:1]
        # Until the first save nobody knows what differs between workers, and little is at stake.
        return bool(newest) and newest[0].step < self._step and self._attempt.is_current()

    def _write_or_discard(self, folder: str) -> Rescued | None:
        draft = Draft.claim(self._attempt, self._step)
        try:
            return self._write(folder, draft)
        except RefusedError:  # On a disk that it has filled, no attempt could even start.
            draft.discard()
            raise

    def _write(self, folder: str, draft: Draft) -> Rescued | None:
        fingerprints = {name: array.fingerprint for name, array in self._arrays.items()}
        self._post(f"{folder}/plan", [self._step, draft.folder.revision, draft.token, fingerprints])
        hooks.observer.reached("rescue", self._step)
        everything = draft.lay_out(self._arrays, range(self._rank, self._rank + 1))
        shares = [_write_share(draft, everything, self._rank)]
        others = self._gather(folder)
        shares += others.values()
        drifting = self._drifting.union(*(s["own"] for s in others.values()))
        approximate = []
        for rank in range(self._size):
            if rank in others and others[rank]["step"] != self._step:
                sources = dict.fromkeys(others[rank]["own"], f"its step {others[rank]['step']}")
            elif rank != self._rank and rank not in others:
                older, step = self._older_values(rank, drifting)
                # Under a label of its own: the worker may yet turn up and write.
                shares.append(_write_share(draft, draft.lay_out_own(older, rank, "older"), rank))
                sources = dict.fromkeys(older, f"its step {step}")
            else:
                continue
            approximate += [
                {"worker": rank, "name": name, "source": sources.get(name, f"worker {self._rank}")}
                for name in sorted(drifting)
            ]
        exact = 1 + sum(share["step"] == self._step for share in others.values())
        assumed = sorted(self._unchecked - drifting) if exact < self._size else []
        entries = [Entry.from_json(entry) for share in shares for entry in share["entries"]]
        sizes = {name: size for share in shares for name, size in share["files"].items()}
        draft.write_index(entries, self._arrays)
        manifest = Manifest(
            self._step,
            self._size,
            "rescue",
            time.time(),
            entries,
            sizes,
            self._notes,
            approximate,
            assumed,
        )
        # A save of this step that was under way may have ended since, with everyone's values.
        needless = draft.folder.revision and not self._is_worth_saving()
        rescued = None if needless else Rescued(draft.commit(manifest), manifest)
        with contextlib.suppress(RefusedError, OutageError):  # Then another survivor saves again.
            self._post(f"{folder}/done", True)
        return rescued

    def _gather(self, folder: str) -> dict[int, dict[str, Any]]:
        """What the other survivors have added."""
        limit = self._began + (_ARRIVAL_SECONDS if self._drifting else 0)
        while len(here := self._objects.list(f"{folder}/here-")) < self._size - 1:
            if time.monotonic() > limit:
                break
            time.sleep(_POLL)
        # None of them has more to write than we had.
        limit = 2 * time.monotonic() - self._began + _SHARE_SECONDS
        ranks = sorted(int(name.rpartition("-")[2]) for name in here)
        shares = threads.each(lambda rank: self._await(f"{folder}/share-{rank}", limit), ranks)
        return {rank: share for rank, share in zip(ranks, shares, strict=True) if share}

    def _add_own(self, folder: str) -> None:
        self._post(f"{folder}/here-{self._rank}", True)
        fingerprints = {name: array.fingerprint for name, array in self._arrays.items()}
        plan = self._await(f"{folder}/plan", 2 * time.monotonic() - self._began + _SHARE_SECONDS)
        if plan is None:
            return
        step, revision, token, theirs = plan
        if step == self._step:
            names = {name for name, _ in fingerprints.items() - theirs.items()}
        else:
            names = {name for name in self._drifting if self._arrays[name].role is Role.LOCAL}
        own = {name: self._arrays[name] for name in names}
        draft = Draft(self._attempt, step, revision, token)
        share = _write_share(draft, draft.lay_out_own(own, self._rank), self._rank)
        self._post(f"{folder}/share-{self._rank}", share | {"step": self._step, "own": sorted(own)})

    def _older_values(self, rank: int, names: Collection[str]) -> tuple[dict[str, Array], int]:
        """A lost worker's last saved values, of things that no other worker's can stand in for."""
        names = {n for n in names if n in self._arrays and self._arrays[n].role is Role.LOCAL}
        return last_saved(self._objects, names, rank, self._size, rescues=True)

    def _post(self, name: str, message: Any) -> None:
        self._objects.create(name, json.dumps(message).encode(), durable=False)

    def _await(self, name: str, limit: float) -> Any:
        while True:
            with contextlib.suppress(ValueError):  # It is missing, or half written.
                return json.loads(self._objects.read(name, manifests.LARGEST) or b"")
            if time.monotonic() > limit:
                return None
            time.sleep(_POLL)


def _write_share(draft: Draft, layout: Layout, writer: int) -> dict[str, Any]:
    draft.write([layout], writer)
    return {"entries": [entry._asdict() for entry in layout.entries()], "files": layout.sizes}
