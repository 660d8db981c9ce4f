"""An engine's life under an API that has no last step and no close.

The first worker whose script ends says how many calls it made. No save can follow, so each other
worker closes its engine, from a thread, once it has made as many. From then on nobody watches
anybody, and each may take as long as it likes to exit.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from resilient.compat._files import Files
from resilient.compat._keeper import FileKeeper
from resilient.errors import ConfigError, PeerLostError, Preempted, ResilientError
from resilient.loop.engine import Engine
from resilient.loop.options import Options
from resilient.loop.uncaught import closing_on_uncaught

_TICK = 0.02
_MESSAGE_SECONDS = 1.0


class Lifetime:
    # There is one at a time, since a signal goes to one engine.
    current: "Lifetime | None" = None

    def __init__(self, options: Options, files: Files) -> None:
        if Lifetime.current:
            Lifetime.current.finish()
        self.engine = Engine(options)
        self.keeper = FileKeeper(self.engine, files, self._release_watcher)
        self._pid = os.getpid()
        self._begun = self._done = 0
        self._end: tuple[int, int] | None = None  # who ended first, and after how many calls
        self._counting = threading.Lock()
        self._closing = threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="resilient-end", daemon=True)
        self.engine.open(self.keeper)
        self._watcher.start()
        Lifetime.current = self
        self._hooked = contextlib.ExitStack()
        self._hooked.enter_context(closing_on_uncaught(self.close))
        atexit.register(self._on_exit)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        with self._counting:
            self._begun += 1
            error = self._overrun()
        try:
            if error:
                self.close(error)
                raise error
            yield
        finally:
            self._done += 1

    def close(self, error: BaseException | None = None) -> None:
        with self._closing:
            self.engine.close(error)

    def finish(self) -> None:
        """Ends the engine on all workers, because this one will make no more calls."""
        Lifetime.current = None
        atexit.unregister(self._on_exit)
        self._hooked.close()
        try:
            if not self.engine.alarm.ended.is_set():
                self._announce([self.engine.group.rank, self._begun])
            self.close()
        finally:
            self._watcher.join(_MESSAGE_SECONDS)

    def _watch(self) -> None:
        alarm = self.engine.alarm
        # A failure here is the training thread's to raise, at its next call.
        with contextlib.suppress(ResilientError, Preempted):
            if not (end := self.engine.group.await_idly("end")):
                return
            with self._counting:
                self._end = end[0], end[1]
                error = self._overrun()
            if error:
                alarm.raise_for(error)
            while not alarm.ended.is_set():
                if self._begun == self._done == end[1]:
                    self.close()
                alarm.ended.wait(_TICK)

    def _overrun(self) -> ConfigError | None:
        if self._end is None or self._begun <= self._end[1]:
            return None
        return ConfigError(
            f"Worker {self._end[0]} ended after {self._end[1]} calls of the handler, but another "
            "goes on. Unless it printed an error, make all workers take the same number of steps."
        )

    def _release_watcher(self) -> None:
        self._announce(None)

    def _announce(self, end: list[int] | None) -> None:
        def put() -> None:
            with contextlib.suppress(PeerLostError):
                self.engine.group.put("end", end)

        # A write to a frozen leader never returns.
        writer = threading.Thread(target=put, name="resilient-message", daemon=True)
        writer.start()
        writer.join(_MESSAGE_SECONDS)

    def _on_exit(self) -> None:
        if os.getpid() == self._pid:
            # The script has chosen its exit code by now.
            with contextlib.suppress(ResilientError, Preempted):
                self.finish()
