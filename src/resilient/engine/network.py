"""Messages and signs of life, over the key-value store of TensorFlow's coordination service.

Announcement N is at `log/PAGE/N`, and a report at `TOPIC/NUMBER/RANK`. A key can be set only once.
"""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from resilient import hooks
from resilient.errors import PeerLostError
from resilient.notices import signals
from resilient.protocol import limits, messages
from resilient.protocol.effects import Announce, Tell
from resilient.protocol.events import Event, Gathered, Heard, PeerLost
from resilient.protocol.messages import Closed, Failure, Farewell, Open
from resilient.runtime.private import CoordinationService

_PAGE = 64  # announcements that are deleted at once
# The leader remembers each read that timed out, so a read waits long, and is ended by a write.
_READ_SECONDS = 3600.0
_loops = itertools.count()


class Network:
    def __init__(self, service: CoordinationService, post: Callable[[Event], object]) -> None:
        self.suspicious = threading.Event()  # cuts short the pause between checks of health
        self.unwatched = threading.Event()
        self._service, self._post = service, post
        self._loop = next(_loops)  # Every worker makes the same loops in the same order.
        self._heard = self._pages_deleted = 0
        self._awaited: dict[str, int] = {}  # the keys of reports that the leader waits for
        self._closed = False
        self._threads: list[threading.Thread] = []

    @property
    def awaited(self) -> int:
        return next(reversed([*self._awaited.values()]), 0)

    def start(self) -> None:
        self._spawn("listener", self._listen)
        self._spawn("health", self._watch_health)

    def send(self, effect: Announce | Tell) -> None:
        if isinstance(effect, Announce):
            self._spawn("message", self._put, _in_log(effect.place), effect.message)
        elif rank := self._service.rank:
            key = f"{effect.topic}/{effect.number}/{rank}"
            self._spawn("message", self._put, key, effect.report)
        else:
            self._spawn("gather", self._gather, effect)

    def abort_collectives(self, message: str) -> None:
        self._spawn("abort", self._service.abort_collectives, message)

    def close(self) -> None:
        """Ends the threads: one that came back from TensorFlow at exit would abort the process."""
        self._closed = True
        for key in list(self._awaited):
            self._spawn("message", self._put, key, Farewell())
        limit = time.monotonic() + limits.MESSAGE
        for thread in self._threads:
            thread.join(max(limit - time.monotonic(), 0))

    def _spawn(self, name: str, target: Callable[..., None], *args: Any) -> None:
        def run() -> None:
            try:
                target(*args)
            except PeerLostError:
                self._post(PeerLost(0))

        thread = threading.Thread(target=run, name=f"resilient-{name}", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _put(self, key: str, message: messages.Message) -> None:
        self._service.put(f"resilient/{self._loop}/{key}", messages.encode(message, self._heard))

    def _get(self, key: str) -> messages.Envelope:
        while not (text := self._service.get(f"resilient/{self._loop}/{key}", _READ_SECONDS)):
            pass
        return messages.decode(text)

    def _listen(self) -> None:
        message = None
        while not isinstance(message, Closed | Failure):
            message = self._get(_in_log(self._heard)).message
            if isinstance(message, Open):
                hooks.observer.reached("agree")
            self._heard += 1
            self._post(Heard(message))

    def _gather(self, mine: Tell) -> None:
        folder, reports, heard = f"{mine.topic}/{mine.number}", [mine.report], self._heard
        for rank in range(1, self._service.size):
            self._awaited[key := f"{folder}/{rank}"] = rank
            envelope = None if self._closed else self._get(key)
            del self._awaited[key]
            if self._closed or not envelope:
                return
            reports.append(envelope.message)
            heard = min(heard, envelope.heard)
        self._post(Gathered(mine.topic, reports))
        self._service.delete(f"resilient/{self._loop}/{folder}")
        while (page := self._pages_deleted) < heard // _PAGE:
            self._pages_deleted = page + 1
            self._service.delete(f"resilient/{self._loop}/log/{page}")

    def _watch_health(self) -> None:
        """In a ring someone watches each worker. All watch the leader, which has the store."""
        service, began = self._service, time.monotonic()
        peers = sorted({0, (service.rank + 1) % service.size} - {service.rank})
        while not self.unwatched.wait(limits.TICK * self.suspicious.wait(limits.HEALTH_INTERVAL)):
            for peer in peers:
                if not service.answers(peer, limits.HEALTH):
                    self._post(PeerLost(peer))
                    return
            # Only a process's first loop takes over from TensorFlow's handler.
            early = not self._loop and time.monotonic() < began + limits.SWALLOWED
            with contextlib.suppress(PeerLostError):
                if early and signals.is_watching() and service.swallowed_sigterm(0.01):
                    os.kill(os.getpid(), signal.SIGTERM)  # so that the user's handler runs too


def _in_log(place: int) -> str:
    return f"log/{place // _PAGE}/{place}"
