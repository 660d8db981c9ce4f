"""Messages between workers, over the coordination service's key-value store."""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from resilient.errors import PeerLostError
from resilient.log import log

WAIT_SECONDS = 1800.0  # the limit on a wait for a live peer
_SLICE = 0.1
# The leader remembers each read that timed out, so idle waits are long and are ended by a write.
_IDLE_SLICE = 3600.0
_loops = itertools.count()


class Service(Protocol):
    rank: int
    size: int

    def put(self, key: str, value: str) -> bool:
        """Sets `key`, unless it is set. Tells whether it did."""

    def get(self, key: str, timeout: float) -> str | None:
        """Waits for `key`. None if it doesn't come."""

    def delete(self, prefix: str) -> None: ...

    def answers(self, rank: int, timeout: float) -> bool: ...

    def abort_collectives(self, message: str) -> None: ...

    def swallowed_sigterm(self, timeout: float) -> bool: ...


class LocalService:
    """The service of a worker that is alone, so that one worker runs the same code as many."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()

    def put(self, key: str, value: str) -> bool:
        with self._changed:
            new = key not in self._values
            self._values.setdefault(key, value)
            self._changed.notify_all()
        return new

    def get(self, key: str, timeout: float) -> str | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._values, timeout)
            return self._values.get(key)

    def delete(self, prefix: str) -> None:
        with self._changed:
            self._values = {k: v for k, v in self._values.items() if not k.startswith(f"{prefix}/")}

    def answers(self, rank: int, timeout: float) -> bool:
        return True

    def abort_collectives(self, message: str) -> None:
        pass

    def swallowed_sigterm(self, timeout: float) -> bool:
        return False


class Abandoned(Exception):
    """A wait was given up, because the group has failed or is closing."""


class Group:
    def __init__(self, service: Service, limit: float = WAIT_SECONDS) -> None:
        self.service = service
        self.rank = service.rank
        self.size = service.size
        self.limit = limit
        self.abandoned = threading.Event()
        # Every worker makes the same loops in the same order, so the numbers match.
        self._prefix = f"resilient/{next(_loops)}"
        self._counts: Counter[str] = Counter()

    def put(self, key: str, value: Any = None) -> bool:
        return self.service.put(f"{self._prefix}/{key}", json.dumps([value]))

    def peek(self, key: str, timeout: float) -> list[Any]:
        """The value of `key` in a list, or an empty list if it doesn't come in time."""
        return list(json.loads(self.service.get(f"{self._prefix}/{key}", timeout) or "[]"))

    def await_idly(self, key: str) -> Any:
        """Waits for a key that may never come. Whoever closes the group must set it."""
        while not (found := self.peek(key, _IDLE_SLICE)):
            pass
        return found[0]

    def exchange(self, channel: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Gives every worker `decide(all workers' values)`, computed on the leader.

        All workers make the same calls on a channel in the same order, one at a time.
        """
        number = self._counts[channel]
        self._counts[channel] += 1
        topic = f"{channel}/{number}"
        if self.rank:
            self.put(f"{topic}/{self.rank}", value)
            return self._await(f"{topic}/decision", 0)
        values = [_as_sent(value), *(self._await(f"{topic}/{r}", r) for r in range(1, self.size))]
        decision = _as_sent(decide(values))
        self.put(f"{topic}/decision", decision)
        # Everyone who has spoken in this exchange is done with the one before.
        self.service.delete(f"{self._prefix}/{channel}/{number - 1}")
        return decision

    def _await(self, key: str, rank: int) -> Any:
        start = time.monotonic()
        patience = 30
        while not (found := self.peek(key, _SLICE)):
            if self.abandoned.is_set():
                raise Abandoned
            if time.monotonic() - start > patience:
                log.warning(
                    "Waiting for worker %d to get to the same place (%d s).", rank, patience
                )
                patience *= 4
            if time.monotonic() - start > self.limit:
                raise PeerLostError(f"worker {rank} did not answer for {self.limit:g} s")
        return found[0]


def _as_sent(value: Any) -> Any:
    return json.loads(json.dumps(value))
