"""The checkpoints of a run directory: finding them, and removing old ones."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from resilient import hooks, journal
from resilient.errors import ConfigError, DamagedCheckpointError
from resilient.store import files
from resilient.store import manifest as manifests
from resilient.store.manifest import Manifest

_FOLDER_NAME = re.compile(r"step-(\d{8,})(?:\.(\d+))?")
_PRUNED = "pruned.json"  # the manifest of a checkpoint that is being removed, or was


def resolve(directory: str | os.PathLike[str], *, train: bool = False) -> Path:
    """The absolute path of the run directory that the user named, to `train` in or to read."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise ConfigError(f"The run directory must be a path, not {directory!r}.")
    text = os.fspath(directory)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", text):  # pathlib folds "s3://" into "s3:/".
        raise ConfigError(
            f"{text} is a URL, and URLs are not supported yet. Give a folder on a file system "
            "that all workers share."
        )
    return hooks.observer.directory(Path(text).expanduser().resolve(), train=train)


def is_ours(name: str) -> bool:
    """Whether this name in a run directory is one that we write."""
    others = journal.FILE, ".attempts", "report.html"
    return name in others or bool(_FOLDER_NAME.fullmatch(re.sub(r"^damaged-\d+-", "", name)))


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    revision: int  # A step is saved again when its state has changed, as at the end of a fit.
    path: Path

    @classmethod
    def at(cls, directory: Path, step: int, revision: int) -> "Checkpoint":
        suffix = f".{revision}" if revision else ""
        return cls(step, revision, directory / f"step-{step:08d}{suffix}")

    def manifest(self) -> Manifest:
        manifest = manifests.read(self.path)
        if manifest.step != self.step:
            raise DamagedCheckpointError(f"its manifest is that of step {manifest.step}")
        return manifest


def _folders(directory: Path) -> list[Checkpoint]:
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = [
        Checkpoint(int(match[1]), int(match[2] or 0), directory / match[0])
        for match in map(_FOLDER_NAME.fullmatch, names)
        if match
    ]
    return sorted(found, reverse=True)


def checkpoints(directory: Path) -> list[Checkpoint]:
    """The committed checkpoints, whole or not, newest first."""
    return [c for c in _folders(directory) if c.path.is_dir() and not (c.path / _PRUNED).exists()]


def place_for(directory: Path, step: int) -> Checkpoint:
    """Where the next checkpoint of `step` goes."""
    taken = [c.revision for c in _folders(directory) if c.step == step]
    return Checkpoint.at(directory, step, max(taken, default=-1) + 1)


def set_aside(checkpoint: Checkpoint) -> Path:
    """Renames a damaged checkpoint, so that it neither counts as kept nor is tried again."""
    names = (f"damaged-{n}-{checkpoint.path.name}" for n in itertools.count(1))
    target = next(path for path in map(checkpoint.path.with_name, names) if not path.exists())
    return checkpoint.path.rename(target)


def prune(directory: Path, keep: int) -> None:
    """Removes all but the newest `keep` checkpoints. Only files that a manifest lists go."""
    for checkpoint in checkpoints(directory)[keep:]:
        with contextlib.suppress(DamagedCheckpointError):  # Then we can't tell what is ours.
            if not checkpoint.path.is_symlink():
                checkpoint.manifest()
                (checkpoint.path / manifests.FILE).rename(checkpoint.path / _PRUNED)
                files.sync(checkpoint.path)
    for checkpoint in _folders(directory):
        if (checkpoint.path / _PRUNED).exists():
            _remove(checkpoint)


def _remove(checkpoint: Checkpoint) -> None:
    folder = checkpoint.path
    with contextlib.suppress(DamagedCheckpointError):
        ours = [folder / name for name in manifests.read(folder, _PRUNED).files]
        for path in ours:
            if path.parent.resolve() == path.parent:
                path.unlink(missing_ok=True)
        hooks.observer.reached("prune", checkpoint.step)
        inside = {parent for path in ours for parent in path.parents if folder in parent.parents}
        for inner in sorted(inside, reverse=True):
            with contextlib.suppress(OSError):  # It holds someone else's file.
                inner.rmdir()
    # Beside someone else's file the marker stays, or the folder would look like a damaged one.
    if os.listdir(folder) == [_PRUNED]:
        (folder / _PRUNED).unlink()
        folder.rmdir()
