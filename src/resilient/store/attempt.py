"""An attempt's hold on a run directory: one job at a time, and no commit from an older one.

Each attempt drafts checkpoints in a folder of its own, and commits one by renaming it into the run
directory. A new attempt takes the older ones' folders away before it looks for checkpoints, so a
straggler's rename either came before that look or fails.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
from pathlib import Path

from resilient import hooks
from resilient.errors import CheckpointError, ConfigError
from resilient.store import directory as run_directory
from resilient.store import files
from resilient.store import manifest as manifests
from resilient.store.lease import Lease
from resilient.store.manifest import Manifest

_WORK = ".attempts"
VISIBLE_SECONDS = 10.0  # how long a file may take to show on another host


class Attempt:
    def __init__(self, directory: Path, number: int, token: str) -> None:
        self.directory = directory
        self.number = number
        self.token = token
        self.folder = directory / _WORK / str(number)
        self._lease = Lease(self.folder)

    @classmethod
    def begin(cls, directory: Path, after: int = 0) -> "Attempt":
        """Takes the directory, on the leader, for an attempt numbered higher than `after`."""
        try:
            (directory / _WORK).mkdir(parents=True, exist_ok=True)
            older = _numbers(directory)
            if older and Lease(directory / _WORK / str(older[-1])).is_live():
                raise _in_use(directory)
            attempt = cls(directory, max([after, *older]) + 1, secrets.token_hex(8))
            if not attempt._lease.take(attempt.token):
                raise _in_use(directory)
            attempt._remove_older()
            files.sync(directory.parent)
        except OSError as error:
            raise _unwritable(directory, error) from error
        return attempt

    def join(self, rank: int) -> None:
        """Checks that this worker sees the leader's directory, and can write to it."""
        limit = time.monotonic() + VISIBLE_SECONDS
        while self._lease.owner().get("token") != self.token:
            if time.monotonic() > limit:
                raise ConfigError(
                    f"Worker {rank} does not see the leader's files in {self.directory}, so the "
                    "workers don't share that directory. Give all of them the same folder on a "
                    "shared file system."
                )
            time.sleep(0.02)
        try:
            (self.folder / f"worker-{rank}").touch()
        except OSError as error:
            raise _unwritable(self.directory, error) from error

    def draft(self, name: str) -> Path:
        """The folder in which a checkpoint is put together."""
        self._check_newest()
        path = self.folder / name
        path.mkdir(exist_ok=True)
        return path

    def commit(self, draft: Path, manifest: Manifest) -> None:
        files.write(draft / manifests.FILE, manifest.encode())
        hooks.observer.reached("commit", manifest.step)
        self._check_newest()
        draft.rename(run_directory.place_for(self.directory, manifest.step).path)
        files.sync(self.directory)
        hooks.observer.reached("committed", manifest.step)

    def release(self) -> None:
        """Lets the next attempt start at once, and frees the space of unfinished saves."""
        self._lease.release()
        for draft in self.folder.glob("step-*"):
            shutil.rmtree(draft, ignore_errors=True)

    @property
    def is_current(self) -> bool:
        newest = max(_numbers(self.directory), default=0)
        return newest == self.number and self._lease.owner().get("token") == self.token

    def _check_newest(self) -> None:
        if not self.is_current:
            raise CheckpointError(
                f"A newer attempt has taken over {self.directory}, or it was moved or removed, so "
                "this one saves nothing."
            )

    def _remove_older(self) -> None:
        work = self.folder.parent
        for number in _numbers(self.directory):
            if number < self.number:
                (work / str(number)).rename(work / f"debris-{number}-{self.token}")
        for debris in work.glob("debris-*"):
            shutil.rmtree(debris, ignore_errors=True)


def looks_live(directory: Path) -> bool:
    return any(Lease(directory / _WORK / str(n)).looks_live() for n in _numbers(directory)[-1:])


def _numbers(directory: Path) -> list[int]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(int(n) for n in os.listdir(directory / _WORK) if re.fullmatch("[0-9]+", n))
    return []


def _in_use(directory: Path) -> ConfigError:
    return ConfigError(
        f"Another job is training in {directory} now. Stop that job, or give this one a "
        "directory of its own."
    )


def _unwritable(directory: Path, error: OSError) -> ConfigError:
    return ConfigError(
        f"The run directory {directory} can't be written to ({error}). Give a folder that "
        "every worker may write to."
    )
