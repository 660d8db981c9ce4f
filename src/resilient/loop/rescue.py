"""Saving the held state after a failure, through the file system alone.

The first survivor to take a lease writes all of its copy, and commits. The others add only the
values in which theirs differs. If the writer dies too, they start again under the next lease.
"""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from resilient import hooks
from resilient.loop.restoring import last_saved
from resilient.loop.saving import parts
from resilient.store import directory as run_directory
from resilient.store import files, layout
from resilient.store.arrays import Array, Role, Snapshot
from resilient.store.attempt import Attempt
from resilient.store.lease import Lease
from resilient.store.manifest import Entry, Manifest

_ARRIVAL_SECONDS = 0.5  # Survivors learn of a failure within about 0.2 s of each other.
_SHARE_SECONDS = 3.0
_POLL = 0.005


class Rescue:
    def __init__(
        self, attempt: Attempt, held: Snapshot, drifting: Collection[str], rank: int, size: int
    ) -> None:
        """`drifting` names the arrays that differed between workers when last compared."""
        self._attempt = attempt
        self._step, self._notes = held.step, held.notes
        self._arrays = held.arrays | held.common
        self._drifting = (set(drifting) & self._arrays.keys()) - held.common.keys()
        self._unchecked = {
            n for n, a in held.arrays.items() if a.role is Role.LOCAL
        } - held.common.keys()
        self._rank, self._size = rank, size
        self._began = time.monotonic()

    def run(self, limit: float) -> Manifest | None:
        """Returns when the state is as safe as it can be. Gives the manifest, on the writer."""
        newest = run_directory.checkpoints(self._attempt.directory)[:1]
        # Until the first save nobody knows what differs between workers, and little is at stake.
        if not (self._attempt.is_current and newest and newest[0].step < self._step):
            return None
        for number in range(self._size):
            lease = Lease(self._attempt.folder / f"rescue-{number}")
            if lease.take():
                try:
                    return self._write(lease.folder)
                finally:
                    lease.release()
            self._add_own(lease.folder)
            while lease.is_live() and time.monotonic() < self._began + limit:
                pass
            if (lease.folder / "done").exists() or not self._attempt.is_current:
                break
        return None

    def _write(self, folder: Path) -> Manifest:
        (folder / "draft").mkdir()
        fingerprints = {name: array.fingerprint for name, array in self._arrays.items()}
        files.write(folder / "plan", json.dumps([self._step, fingerprints]).encode())
        hooks.observer.reached("rescue", self._step)
        everything = layout.share(self._arrays, (), 0, 1, part=self._rank)
        shares = [_write_part(folder, everything)]
        others = self._gather(folder)
        shares += others.values()
        drifting = self._drifting.union(*(s["own"] for s in others.values()))
        approximate = []
        for rank in range(self._size):
            if rank in others and others[rank]["step"] != self._step:
                sources = dict.fromkeys(others[rank]["own"], f"its step {others[rank]['step']}")
            elif rank != self._rank and rank not in others:
                older, step = self._older_values(rank, drifting)
                # A part number of its own: the worker may yet turn up and write.
                share = layout.share(older, older, rank, self._size, part=self._size + rank)
                shares.append(_write_part(folder, share))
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
        for part in {name.partition("/")[0] for name in sizes}:
            (folder / part).rename(folder / "draft" / part)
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
        self._attempt.commit(folder / "draft", manifest)
        (folder / "done").touch()
        return manifest

    def _gather(self, folder: Path) -> dict[int, dict[str, Any]]:
        """What the other survivors have added."""
        if self._drifting:
            limit = self._began + _ARRIVAL_SECONDS
            while len(list(folder.glob("here-*"))) < self._size - 1 and time.monotonic() < limit:
                time.sleep(_POLL)
        # None of them has more to write than we had.
        limit = 2 * time.monotonic() - self._began + _SHARE_SECONDS
        ranks = [int(path.name.removeprefix("here-")) for path in folder.glob("here-*")]
        shares = {rank: _await_json(folder / f"share-{rank}", limit) for rank in sorted(ranks)}
        return {rank: share for rank, share in shares.items() if share}

    def _add_own(self, folder: Path) -> None:
        (folder / f"here-{self._rank}").touch()
        fingerprints = {name: array.fingerprint for name, array in self._arrays.items()}
        plan = _await_json(folder / "plan", 2 * time.monotonic() - self._began + _SHARE_SECONDS)
        if plan is None:
            return
        step, theirs = plan
        if step == self._step:
            names = {name for name, _ in fingerprints.items() - theirs.items()}
        else:
            names = {name for name in self._drifting if self._arrays[name].role is Role.LOCAL}
        own = {name: self._arrays[name] for name in names}
        share = _write_part(folder, layout.share(own, own, self._rank, self._size))
        share |= {"step": self._step, "own": sorted(own)}
        files.write(folder / f"share-{self._rank}", json.dumps(share).encode())

    def _older_values(self, rank: int, names: Collection[str]) -> tuple[dict[str, Array], int]:
        """A lost worker's last saved values, of things that no other worker's can stand in for."""
        names = {n for n in names if n in self._arrays and self._arrays[n].role is Role.LOCAL}
        return last_saved(self._attempt.directory, names, rank, self._size, rescues=True)


def _write_part(folder: Path, share: layout.Share) -> dict[str, Any]:
    written = parts().write(folder / share.part, share.blocks)
    return {"entries": [vars(entry) for entry in share.entries], "files": written}


def _await_json(path: Path, limit: float) -> Any:
    while not path.exists():
        if time.monotonic() > limit:
            return None
        time.sleep(_POLL)
    return json.loads(path.read_bytes())
