"""The objects of a pool: its charter, its epochs and its head's beats. See docs/format.md."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from resilient.errors import ConfigError
from resilient.protocol import limits
from resilient.protocol.membership.records import Create, Epoch, Look, Seen
from resilient.store.attempt import check_conditional_writes
from resilient.store.objects import Objects, is_url

_Record = TypeVar("_Record")

CHARTER = "pool.json"
_EPOCH = re.compile(r"epoch/([1-9]\d{0,17})")
_BEAT = re.compile(r"beat/\d+-[0-9a-f]+-\d+")  # the epoch, the head's token, and a count
_LARGEST = 16 << 20
_PAUSE = 0.05


class Charter(msgspec.Struct):
    """What the first launcher lays down."""

    secret: str
    job: dict[str, str]  # what must be the same on all hosts


class Pool:
    def __init__(
        self, objects: Objects, token: str, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.objects, self._token, self._sleep = objects, token, sleep
        self._beats = itertools.count()

    def charter(self) -> Charter | None:
        try:
            return self._read(CHARTER, Charter)
        except msgspec.DecodeError:
            raise ConfigError(
                f"{self.objects}/{CHARTER} is damaged, or is not a pool's. Give --pool a new "
                "folder. The run's checkpoints don't depend on the pool."
            ) from None

    def found(self, mine: Charter) -> Charter:
        """Gives the pool's charter, which is `mine` if there was none."""
        if not is_url(location := self.objects.location):
            with contextlib.suppress(OSError):  # The first write will say what is wrong.
                os.makedirs(location, 0o700)  # It is about to hold the secret.
        check_conditional_writes(self.objects, name := f"beat/0-{self._token}-0")
        self.objects.create(CHARTER, msgspec.json.encode(mine))
        self.objects.delete(name)
        return self.charter() or mine

    def run(self, job: Look | Create) -> Seen:
        if isinstance(job, Create):
            epoch = job.epoch
            if self.objects.create(f"epoch/{epoch.number}", msgspec.json.encode(epoch)):
                return Seen(job, epoch)
            return Seen(job, self.newest(epoch.number - 1))
        beats = [*filter(_BEAT.fullmatch, self.objects.list("beat/"))]
        if job.beat:  # Each has a new name, since buckets limit how often one name is written.
            name = f"beat/{job.after}-{self._token}-{next(self._beats)}"
            self.objects.create(name, b".", durable=False)
            self.objects.delete(*beats)
        return Seen(job, self.newest(job.after), " ".join(beats))

    def newest(self, after: int) -> Epoch | None:
        """None if there is none after that number. Epochs are never deleted, so none is skipped."""
        if not after:
            found = map(_EPOCH.fullmatch, self.objects.list("epoch/"))
            number = max((int(match[1]) for match in found if match), default=0)
            return self._epoch(number) if number else None
        newest = None
        while epoch := self._epoch(after := after + 1):
            newest = epoch
        return newest

    def _epoch(self, number: int) -> Epoch | None:
        try:
            return self._read(f"epoch/{number}", Epoch)
        except msgspec.DecodeError:  # Its writer died. With no hosts, any host may go on from it.
            return Epoch(number)

    def _read(self, name: str, kind: type[_Record]) -> _Record | None:
        tries = itertools.count(1)
        while (content := self.objects.read(name, _LARGEST)) is not None:
            try:
                return msgspec.json.decode(content, type=kind)
            except msgspec.DecodeError:  # On a disk it may be half written.
                if next(tries) * _PAUSE > limits.VISIBLE:
                    raise
                self._sleep(_PAUSE)
        return None
