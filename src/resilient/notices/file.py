"""A file whose appearance or change is a notice. It is the user's, so it is only read."""

import math
import os
import stat
import time
from pathlib import Path

from resilient.errors import ConfigError
from resilient.notices import process
from resilient.notices.polling import Source
from resilient.protocol.messages import Recurs

_SKEW_SECONDS = 1.0


def source(path: str | os.PathLike[str]) -> Source:
    ask = _File(Path(path).absolute()).ask
    return Source(f"the file {os.fspath(path)}", ask, recurs=Recurs.NOWHERE)


class _File:
    def __init__(self, path: Path) -> None:
        if os.path.isdir(path):
            raise ConfigError(f"The notice file {path} is a folder. Name a file inside it.")
        self._path = path
        self._version: tuple[int, int, int] | None = None
        self._written: float | None = None  # None: there is no file, or a stale one
        try:
            status = path.stat()
        except OSError:
            return
        # Only here do we need the file system's clock. Later, any change is news.
        self._version = _version(status)
        age = time.time() - status.st_mtime
        if -_SKEW_SECONDS < age < process.age():
            self._written = time.monotonic() - max(age, 0.0)

    def ask(self) -> float | bool | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        changed = _version(status) != self._version
        if changed:
            self._version, self._written = _version(status), time.monotonic()
        if self._written is None:
            return None
        if (seconds := self._seconds(status)) is not None:
            return self._written + seconds - time.monotonic()
        return not changed  # Its writer gets until the next look to put a number in.

    def _seconds(self, status: os.stat_result) -> float | None:
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
            return None
        try:
            with self._path.open("rb") as file:
                seconds = float(file.read(64))
        except (OSError, ValueError):
            return None
        return seconds if math.isfinite(seconds) else None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_mtime_ns, status.st_size
