"""The objects of a run directory. All I/O goes through here, and every call has a deadline."""

import concurrent.futures
import dataclasses
import math
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from resilient import paths
from resilient.errors import ConfigError, OutageError, RefusedError
from resilient.log import log
from resilient.protocol import limits
from resilient.store import threads
from resilient.store.disk import Disk
from resilient.store.driver import Chunk, Driver, Lasting, Passing

_Result = TypeVar("_Result")

_SLOWEST_BYTES_PER_SECOND = 2e6  # A large call gets more time.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_TICK = 0.1
_SMALL = 1 << 20
_LONGEST_KEY = 1024  # of an object, in S3 and in Google Cloud Storage


def locate(
    directory: str | os.PathLike[str], role: str = "the run directory", *, folder: bool = True
) -> str:
    """The URL or the absolute path that stands for what the user named. It need not exist yet.

    Args:
        role: What it is for, in the words of the `ConfigError` that a bad path or URL raises.
        folder: False if it names a file.
    """
    subject = role[0].upper() + role[1:]
    if not isinstance(directory, str | os.PathLike) or not isinstance(os.fspath(directory), str):
        raise ConfigError(f"{subject} must be a path or a URL, not {directory!r}.")
    text = os.fspath(directory)
    # pathlib folds "s3://" into "s3:/".
    if not (url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://?([^/]*)(.*)", text, re.S)):
        if {"s3:", "gs:"} & set(text.split("/")):
            raise ConfigError(
                f"{text} is a local folder, but looks like a URL that went through abspath() or "
                "resolve(). Give the URL as it is."
            )
        with paths.using(text, role):
            path = os.path.expanduser(text)
            resolving = threads.start(lambda: _real_path(path, folder))
            if concurrent.futures.wait([resolving], limits.SILENT).done:
                return resolving.result()
            return os.path.abspath(path)  # The mount hangs, which the first real call will report.
    scheme, bucket, parts = url[1].lower(), url[2], [part for part in url[3].split("/") if part]
    if scheme not in ("s3", "gs"):
        raise ConfigError(
            f"{subject} is a URL with the unknown scheme {scheme}://. Give s3://, gs://, or "
            + ("the path of a folder that all workers share." if folder else "a file's path.")
        )
    # These messages don't quote the URL, since it may hold a secret.
    if not re.fullmatch(r"[\w.-]+", bucket) or {".", ".."} & set(parts) or not (folder or parts):
        raise ConfigError(
            f"{subject} must look like {scheme}://bucket/{'folder' if folder else 'file'}, with no "
            'password and no "..". Credentials come from the environment.'
        )
    key = "/".join(parts)
    if re.search("[\0-\x1f\ud800-\udfff]", key) or len(key.encode()) > _LONGEST_KEY:
        raise ConfigError(
            f"{subject} is a URL that no bucket can hold. After the bucket's name, give at most "
            f"{_LONGEST_KEY} bytes of UTF-8, with no control characters."
        )
    return "/".join([f"{scheme}://{bucket}", *parts])


def _real_path(path: str, folder: bool) -> str:
    """Raises `OSError` if no folder, or no file, can be at `path`."""
    real = os.path.realpath(path)
    try:
        os.stat(f"{real}/." if folder else real)  # The dot needs a folder that we may enter.
    except OSError as error:
        if paths.is_bad_path(error) and not isinstance(error, FileNotFoundError):
            raise
    return real


def is_url(location: str) -> bool:
    return not os.path.isabs(location)


def _driver(location: str) -> Driver:
    if not is_url(location):
        return Disk(location)
    from resilient.store import bucket  # TensorStore imports NumPy, which is slow.

    scheme, _, name, *parts = location.split("/")
    kind = bucket.S3 if scheme == "s3:" else bucket.GoogleCloudStorage
    return kind(name, "".join(f"{part}/" for part in parts))


class Trouble:
    """The calls that are in trouble now. An outage gets one warning, however many they are."""

    def __init__(self) -> None:
        self.calls: set[object] = set()
        self._past_seconds = 0.0
        self._since = -math.inf  # the start of the present trouble, or the end of the last
        self._warned = False
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._past_seconds + (time.monotonic() - self._since if self.calls else 0)

    def began(self, call: object, since: float, location: str, cause: str) -> None:
        with self._lock:
            if not self.calls:
                self._since = max(self._since, since)
            self.calls.add(call)
            if not self._warned:
                log.warning("The storage of %s is not working (%s). Trying again.", location, cause)
            self._warned = True

    def ended(self, call: object, location: str, *, worked: bool) -> None:
        with self._lock:
            if self.calls == {call}:
                self._past_seconds += time.monotonic() - self._since
                self._since = time.monotonic()
            self.calls.discard(call)
            if self._warned and worked and not self.calls:
                log.warning("The storage of %s works again.", location)
                self._warned = False


@dataclass(frozen=True)
class Objects:
    """Calls raise `OutageError` when their time is up, and `RefusedError` at a lasting refusal.

    An object is created once and never changed, so a call that lands late overwrites nothing.
    """

    location: str
    driver: Driver
    # The seconds that a call may take. It is asked again and again, as a notice may shorten them.
    patience: Callable[[], float] = lambda: limits.STORAGE_AT_START
    trouble: Trouble = field(default_factory=Trouble)

    @classmethod
    def at(cls, location: str) -> "Objects":
        """Takes what `locate` gave, and does no I/O on it yet."""
        try:
            return cls(location, _driver(location))
        except Lasting as error:
            raise ConfigError(f"{location} can't be opened: {error}.") from None

    def __str__(self) -> str:
        return self.location

    def with_patience(self, patience: Callable[[], float]) -> "Objects":
        return dataclasses.replace(self, patience=patience)

    def read(self, name: str, most: int = _SMALL) -> bytes | None:
        """The object, or its last `most` bytes. None if there is none."""
        return self._call("read", name, lambda: self.driver.read(name, most))

    def read_into(self, name: str, offset: int, buffer: Chunk) -> bool:
        """Fills `buffer`. False if the object is missing or too short."""
        size = len(buffer)
        return self._call("read", name, lambda: self.driver.read_into(name, offset, buffer), size)

    def create(self, name: str, *chunks: Chunk, durable: bool = True) -> bool:
        """False if the name is taken by other content. To win a name, put a token in yours."""
        size = sum(map(len, chunks))

        def create() -> bool:
            if self.driver.create(name, chunks, durable):
                return True
            # An earlier try may have worked, though its answer was lost.
            found = self.driver.read(name, size + 1)
            if found is None:
                raise Passing("the name is taken, but can't be read")
            return found == b"".join(chunks)

        return self._call("write", name, create, size)

    def list(self, prefix: str) -> list[str]:
        """All names that begin with `prefix`, at any depth, in order."""
        return sorted(self._call("list", prefix, lambda: self.driver.list(prefix)))

    def delete(self, *names: str) -> None:
        def delete(name: str) -> None:
            self._call("delete", name, lambda: self.driver.delete(name))

        threads.each(delete, names)

    def is_link(self, folder: str) -> bool:
        return self._call("read", folder, lambda: self.driver.is_link(folder))

    def free_bytes(self) -> float:
        return self._call("measure", "", self.driver.free_bytes)

    def _call(self, verb: str, name: str, action: Callable[[], _Result], size: int = 0) -> _Result:
        began, pause, call, worked = time.monotonic(), _FIRST_PAUSE, object(), False
        what = f"Could not {verb} {self.location}/{name}"

        def overdue(cause: str, trouble_after: float, extra: float = 0) -> None:
            age = time.monotonic() - began
            if age - extra > self.patience():
                raise OutageError(f"{what} in {age:.0f} s: {cause}")
            if age - extra > trouble_after:
                self.trouble.began(call, began, self.location, cause)

        cause = "no answer"
        try:
            while True:
                future = threads.start(action)
                while not concurrent.futures.wait([future], _TICK).done:
                    overdue(cause, limits.SILENT, size / _SLOWEST_BYTES_PER_SECOND)
                try:
                    result, worked = future.result(), True
                    return result
                except Lasting as error:
                    raise RefusedError(f"{what}: {error}") from None
                except Passing as error:
                    cause = str(error)
                if pause > _FIRST_PAUSE:  # One failure says little, however late it came.
                    overdue(cause, limits.FAILING)
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self.trouble.ended(call, self.location, worked=worked)
