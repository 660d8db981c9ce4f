"""A folder that shows whether the process that made it is still at work."""

import contextlib
import json
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from resilient import hooks
from resilient.errors import OutageError, RefusedError
from resilient.log import log
from resilient.protocol.limits import Pace
from resilient.store.objects import Objects
from resilient.store.process import Process

_BEAT = re.compile(r"beat-(\d+)")  # with the Unix time in milliseconds
_POLL = 0.05
_held: set[str] = set()  # the tokens of this process's leases


class Lease:
    def __init__(self, objects: Objects, folder: str, pace: Pace) -> None:
        self.news: Callable[[], bytes] = lambda: b"."  # what the next beat says
        self._objects = objects
        self._folder = folder
        self._pace = pace
        self._token = secrets.token_hex(8)
        self._released = threading.Event()
        self._beating: threading.Thread | None = None
        self._owner: dict[str, Any] = {}

    def take(self) -> bool:
        """Makes the folder and holds it. False if someone else has made it."""
        owner = {
            "token": self._token,
            "time": time.time(),
            "directory": self._objects.location,
            "process": Process.this()._asdict(),
        }
        if pooled := hooks.observer.pooled:
            owner["pool"] = {pooled.pool: pooled.epoch}
        _held.add(self._token)
        try:
            if self._objects.create(f"{self._folder}/owner", json.dumps(owner).encode()):
                self._beating = threading.Thread(
                    target=self._beat, name="resilient-beat", daemon=True
                )
                self._beating.start()
        finally:
            if not self._beating:
                _held.remove(self._token)
        return bool(self._beating)

    def _beat(self) -> None:
        """Each beat has a new name, since buckets limit how often one name is written."""
        beats: list[str] = []
        while not self._released.wait(self._pace.beat):
            beats.append(f"{self._folder}/beat-{time.time() * 1000:.0f}")
            with contextlib.suppress(OutageError, RefusedError):
                self._objects.create(beats[-1], self.news(), durable=False)
                self._objects.delete(*beats[:-2])
                del beats[:-2]

    def release(self, seconds: float) -> None:
        """Spares others the wait for silence. Any process that knows the work is over may do it."""
        self._released.set()
        _held.discard(self._token)
        with contextlib.suppress(OutageError, RefusedError):
            objects = self._objects.with_patience(lambda: seconds)
            objects.create(f"{self._folder}/released-{self._token}", b".", durable=False)
            if self._beating:  # A beat under way would make the folder again if it were removed.
                self._beating.join(min(seconds, 0.1))

    def is_live(self) -> bool:
        """Asks the system if the holder is on this host, and otherwise watches for a beat."""
        first, watched, said = None, 0.0, False
        while True:
            before = time.monotonic()
            signs = self._signs()
            if (known := self._known(signs)) is not None:
                return known
            first = signs if first is None else first
            if signs - first:
                return True
            # The clock only shortens the wait, and a wrong one can't do away with it.
            if watched > self._pace.watch and max(watched, self._age(signs)) > self._pace.silence:
                return False
            if watched > self._pace.watch and not said:
                said = True
                log.warning(
                    "The last job%s did not say that it ended. Waiting until it has been silent "
                    "for %g s, in case only its storage has paused.",
                    self.holder(),
                    self._pace.silence,
                )
            time.sleep(_POLL + min(watched / 10, 0.2))
            watched += min(time.monotonic() - before, 1)  # The storage may be paused for us too.

    def looks_live(self) -> bool:
        """A quick guess, by the clock."""
        signs = self._signs()
        known = self._known(signs)
        return self._age(signs) < self._pace.silence if known is None else known

    def latest_news(self) -> list[bytes]:
        """What the last beats say, newest first. One may be half written."""
        beats = sorted(filter(_BEAT.fullmatch, self._signs()), reverse=True)[:2]
        return [self._objects.read(f"{self._folder}/{beat}") or b"" for beat in beats]

    def epochs_ahead(self) -> int:
        """How much later the holder's group is than ours. 0 unless both are of one pool."""
        if pooled := hooks.observer.pooled:
            self._read_owner()
            with contextlib.suppress(KeyError, TypeError):
                return int(self._owner["pool"][pooled.pool] - pooled.epoch)
        return 0

    def holder(self) -> str:
        process = self._process()
        return f" (process {process.pid} on {process.host})" if process else ""

    def _signs(self) -> set[str]:
        names = {
            name.removeprefix(f"{self._folder}/") for name in self._objects.list(f"{self._folder}/")
        }
        if "beat" in names and not _is_released(names):  # Format 1 rewrote this one file.
            names.add(repr(self._objects.read(f"{self._folder}/beat")))
        return {name for name in names if "/" not in name}

    def _known(self, signs: set[str]) -> bool | None:
        """Whether the holder is at work, if that can be told without watching."""
        if _is_released(signs) or "owner" not in signs:
            return False
        self._read_owner()
        if self.epochs_ahead() < 0:  # Its pool has replaced it, even if it lives.
            return False
        process = self._process()
        runs = process.runs() if process else None
        if process and runs and process.pid == os.getpid():
            runs = self._owner.get("token") in _held
        # The holder may run in the directory of which this one is a copy.
        return None if runs and self._owner.get("directory") != self._objects.location else runs

    def _read_owner(self) -> None:
        if not self._owner:
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # half written
                self._owner = dict(json.loads(self._objects.read(f"{self._folder}/owner") or b""))

    def _process(self) -> Process | None:
        with contextlib.suppress(KeyError, TypeError):
            process = Process(**self._owner["process"])
            if isinstance(process.pid, int) and 0 < process.pid < 1 << 31:
                return process
        return None

    def _age(self, signs: set[str]) -> float:
        times = [int(match[1]) / 1000 for match in map(_BEAT.fullmatch, signs) if match]
        if isinstance(taken := self._owner.get("time"), float):
            times.append(taken)
        return time.time() - max(times, default=-math.inf)


def _is_released(signs: set[str]) -> bool:
    return any(sign.startswith("released") for sign in signs)
