"""The checkpoints of a run directory: finding them, and removing old ones.

Folders are never renamed, so a small file in a folder says when it is no checkpoint.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from resilient import hooks
from resilient.errors import CheckpointError, DamagedCheckpointError, RefusedError
from resilient.store import journal, keeping, threads
from resilient.store import manifest as manifests
from resilient.store.keeping import Label, Labelled
from resilient.store.manifest import Manifest
from resilient.store.objects import Objects, locate

ATTEMPTS = ".attempts"
REPORT = "report.html"
DRAFT = "draft.json"  # from before the first byte of a save until just after its commit
PRUNED = "pruned.json"  # from before the first file is deleted
DAMAGED = "damaged.json"
ROLLED_BACK = "rolled-back.json"
OUT_OF_USE = frozenset({PRUNED, DAMAGED, ROLLED_BACK})
METRICS = "metrics.json"  # those that were given after the commit

_FOLDER_NAME = re.compile(r"step-\d{8,}(\.[1-9]\d*)?")


def resolve(directory: str | os.PathLike[str], *, train: bool = False) -> Objects:
    """The run directory that the user named, to `train` in or to read."""
    return Objects.at(hooks.observer.directory(locate(directory), train=train))


def is_ours(name: str) -> bool:
    """Whether this name in a run directory is one that we write, or that format 1 did."""
    others = journal.FOLDER, journal.FORMAT_1_FILE, ATTEMPTS, REPORT
    return name in others or bool(_FOLDER_NAME.fullmatch(re.sub(r"^damaged-\d+-", "", name)))


class Contents(NamedTuple):
    """What a prune needs to know of a checkpoint."""

    files: set[str]  # those that the manifest lists
    label: Label
    has_metrics_file: bool = False


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A step's folder, which may also be unfinished or half removed."""

    step: int
    revision: int  # It counts the saves of one step, finished or not.
    objects: Objects = field(compare=False)
    files: frozenset[str] = field(default=frozenset(), compare=False)  # when it was listed

    @classmethod
    def named(cls, name: str, objects: Objects, files: Iterable[str] = ()) -> "Checkpoint":
        step, _, revision = name.removeprefix("step-").partition(".")
        return cls(int(step), int(revision or 0), objects, frozenset(files))

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}" + (f".{self.revision}" if self.revision else "")

    def __str__(self) -> str:
        return f"{self.objects}/{self.name}"

    def key(self, file: str) -> str:
        return f"{self.name}/{file}"

    def manifest(self) -> Manifest:
        content = self.objects.read(self.key(manifests.FILE), manifests.LARGEST)
        manifest = manifests.decode(content, self)
        if manifest.step != self.step:
            raise DamagedCheckpointError(f"its manifest is that of step {manifest.step}")
        return manifest

    def label(self, manifest: Manifest) -> Label:
        label = Label.read(manifest.notes)
        if METRICS not in self.files:
            return label
        return label.with_metrics(self.objects.read(self.key(METRICS), manifests.LARGEST))

    def contents(self) -> Contents | None:
        """None if this release can't read the manifest."""
        try:
            if manifests.FILE not in self.files:
                return None
            manifest = self.manifest()
            return Contents(set(manifest.files), self.label(manifest), METRICS in self.files)
        except RefusedError:
            raise
        except CheckpointError:
            return None

    def was_committed(self) -> bool:
        """Without the mark of a draft, a missing manifest is damage rather than a cut save."""
        if self.files & OUT_OF_USE:
            return False
        return DRAFT not in self.files or self.contents() is not None


def folders(objects: Objects, step: int | None = None) -> list[Checkpoint]:
    """All folders of steps, or those of one step, newest first."""
    files = defaultdict(set)
    for name in objects.list("step-" if step is None else f"step-{step:08d}"):
        folder, _, file = name.partition("/")
        files[folder].add(file)
    found = [
        Checkpoint.named(name, objects, files[name])
        for name in filter(_FOLDER_NAME.fullmatch, files)
        if files[name] != {""}
    ]
    return sorted((c for c in found if step in (None, c.step) and c.name in files), reverse=True)


def checkpoints(objects: Objects, step: int | None = None) -> list[Checkpoint]:
    """The committed checkpoints, whole or not, newest first."""
    return [folder for folder in folders(objects, step) if folder.was_committed()]


def rolled_back(objects: Objects) -> list[Checkpoint]:
    """The checkpoints that a rollback has set aside, newest first."""
    found = (f for f in folders(objects) if not f.files & {PRUNED, DAMAGED})
    return [folder for folder in found if {ROLLED_BACK, manifests.FILE} <= folder.files]


def is_rolled_back(objects: Objects, step: int) -> bool:
    """Whether a rollback has set aside the last save of this step."""
    return any(ROLLED_BACK in folder.files for folder in folders(objects, step)[:1])


def set_aside(checkpoint: Checkpoint) -> None:
    """Marks a damaged checkpoint, so that it is neither counted as kept, tried nor deleted."""
    if not checkpoint.objects.is_link(checkpoint.name):
        checkpoint.objects.create(checkpoint.key(DAMAGED), b"{}")


def sweep(objects: Objects, may_delete: Callable[[], bool]) -> None:
    """Frees the space of unfinished saves, and keeps their writers from committing them.

    `may_delete` is asked after the listing, so that no save of a newer attempt is in that.
    """
    drafts = [f for f in folders(objects) if DRAFT in f.files and manifests.FILE not in f.files]
    if drafts and may_delete():
        threads.each(_empty, [draft for draft in drafts if not objects.is_link(draft.name)])


def prune(
    objects: Objects,
    newest: Checkpoint,
    keep: int | None,
    may_delete: Callable[[], bool],
    known: dict[str, Contents | None],
) -> None:
    """Removes the checkpoints before `newest` that there is no reason to keep. See `keeping`.

    `may_delete` is as for `sweep`. `known` remembers the folders' contents between calls.
    """
    found = [f for f in folders(objects) if f <= newest and not f.files & {DAMAGED, ROLLED_BACK}]
    if not may_delete():
        return
    unread = [f for f in found if _is_news(f, known.get(f.name))]
    read = threads.each(Checkpoint.contents, unread)
    known.update(zip((folder.name for folder in unread), read, strict=True))
    readable = {f: each for f in found if PRUNED not in f.files and (each := known[f.name])}
    whole = {f: Labelled(f.step, c.label) for f, c in readable.items() if c.files <= f.files}
    best = readable[newest].label.keep_best if newest in readable else None
    reasons = dict(zip(whole, keeping.reasons([*whole.values()], keep, best), strict=True))
    kept, marks, old = 0, [], []
    for folder in found:
        # A checkpoint that lacks a file doesn't count, but stays for as long as a whole one would.
        lacking = folder not in whole and (keep is None or kept < keep)
        if folder in readable and (reasons.get(folder) or lacking):
            kept += folder in whole
            marks += [folder.key(DRAFT)] if DRAFT in folder.files else []
        elif kept and (folder in readable or _is_debris(folder)):
            old.append(folder)
    unmarking = threads.start(lambda: objects.delete(*marks))
    for folder in old:
        if not objects.is_link(folder.name):
            _remove(folder)
        del known[folder.name]
    unmarking.result()


def _is_news(folder: Checkpoint, known: Contents | None) -> bool:
    return known is None or (METRICS in folder.files and not known.has_metrics_file)


def _is_debris(folder: Checkpoint) -> bool:
    """A write that was given up may land after the rest of its folder has gone."""
    marked = folder.files & {DRAFT, PRUNED}
    return bool(marked) or all(map(manifests.DATA_FILE.fullmatch, folder.files))


def _our_files(folder: Checkpoint) -> list[str]:
    marks = DRAFT, METRICS, manifests.FILE
    return [file for file in folder.files if file in marks or manifests.OUR_FILE.fullmatch(file)]


def _empty(folder: Checkpoint) -> None:
    """Leaves the mark, which keeps the folder's name from being used again."""
    if PRUNED not in folder.files:
        folder.objects.create(folder.key(PRUNED), b"{}")
    folder.objects.delete(*map(folder.key, _our_files(folder)))


def _remove(folder: Checkpoint) -> None:
    _empty(folder)
    if manifests.FILE in folder.files:
        hooks.observer.reached("prune", folder.step)
    # Beside someone else's file the mark stays, or the folder would look like a damaged one.
    if folder.files <= {PRUNED, *_our_files(folder)}:
        folder.objects.delete(folder.key(PRUNED))
