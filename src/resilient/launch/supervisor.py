"""Runs a script on local workers until it has finished, failed or been stopped."""

import contextlib
import json
import os
import queue
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from resilient.errors import ConfigError
from resilient.launch.policy import FRUITLESS_RESTARTS, Outcome, Tally
from resilient.launch.process import Message, Parent, Worker
from resilient.launch.worker import Request

_POLL_SECONDS = 0.05
_INTERRUPTED_CODE = 130


class Supervisor:
    """Subclasses say where workers come from, and what to do with what they say."""

    def __init__(self, argv: Sequence[str], workers: int, env: Mapping[str, str] | None = None):
        if not isinstance(workers, int) or workers < 1:
            raise ConfigError(f"The number of workers must be 1 or more, not {workers!r}.")
        if not Path(argv[0]).is_file():
            raise ConfigError(f"There is no script at {argv[0]}. Give the path of a Python file.")
        self.size = workers
        self.workers: list[Worker] = []
        self._argv = list(argv)
        self._env = {**os.environ, **(env or {})}
        self._inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._signals: list[int] = []

    def parent(self) -> Parent:
        raise NotImplementedError

    def request(self, rank: int, plain: Request) -> Request:
        return plain

    def heard(self, rank: int, message: Message) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def poll(self) -> None:
        pass

    def on_signal(self, number: int, *_: object) -> None:
        """A handler for the launcher's own SIGTERM and SIGINT."""
        self._inbox.put((-1, {"event": "signal", "number": number}))

    def run(self) -> int:
        """Gives the exit code."""
        fruitless = 0
        while True:
            tally = self.attempt()
            if tally.outcome is Outcome.FINISHED:
                return 0
            if signal.SIGINT in self._signals:
                return _INTERRUPTED_CODE
            if tally.error:
                self.say("Worker {} failed with code {}; not restarting.".format(*tally.error))
                return tally.error[1]
            if self._signals:
                return tally.restart_code
            fruitless = 0 if tally.progress else fruitless + 1
            if fruitless > FRUITLESS_RESTARTS:
                self.say(f"Giving up: {FRUITLESS_RESTARTS} restarts in a row saved no new step.")
                return 1
            ends = ", ".join(_describe(code) for _, code in sorted(tally.codes.items()))
            self.say(f"The workers ended ({ends}); restarting.")

    def attempt(self) -> Tally:
        """Starts every worker once, and waits for all to end."""
        tally = Tally()
        self.workers = []
        with _reserved_ports(self.size) as ports:
            try:
                parent = self.parent()
                for rank in range(self.size):
                    self.workers.append(self._start(parent, rank, ports))
                self._watch(tally)
            finally:
                for worker in self.workers:
                    worker.send_signal(signal.SIGKILL)
                    worker.close()
        return tally

    def _start(self, parent: Parent, rank: int, ports: list[int]) -> Worker:
        config = {
            "cluster": {"worker": [f"127.0.0.1:{port}" for port in ports]},
            "task": {"type": "worker", "index": rank},
        }
        request = Request(self._argv, {**self._env, "TF_CONFIG": json.dumps(config)}, os.getcwd())
        return Worker(parent, self.request(rank, request), lambda m: self._inbox.put((rank, m)))

    def _watch(self, tally: Tally) -> None:
        since = 0.0  # when the last worker ended
        while len(tally.codes) < self.size:
            self.poll()
            with contextlib.suppress(queue.Empty):
                rank, message = self._inbox.get(timeout=_POLL_SECONDS)
                if message["event"] == "signal":
                    self._pass_on(message["number"])
                    continue
                tally.note(rank, message)
                self.heard(rank, message)
                if message["event"] == "ended":
                    since = time.monotonic()
            if tally.outcome is not Outcome.FINISHED:
                for rank, worker in enumerate(self.workers):
                    if worker.frozen or time.monotonic() - since > tally.patience(rank):
                        worker.send_signal(signal.SIGKILL)

    def _pass_on(self, number: int) -> None:
        send: int = signal.SIGTERM
        if number == signal.SIGINT and number in self._signals:
            self.say("Aborting.")
            send = signal.SIGKILL
        elif number == signal.SIGINT:
            self.say("Saving and stopping. Press Ctrl-C again to abort.")
            for worker in self.workers:
                worker.hurry()
        self._signals.append(number)
        for worker in self.workers:
            worker.send_signal(send)


def _describe(code: int) -> str:
    return f"code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


@contextlib.contextmanager
def _reserved_ports(count: int) -> Iterator[list[int]]:
    """Free ports, bound but not listening: a worker can take one, and nothing else is given it."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(count):
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("", 0))
            ports.append(reservation.getsockname()[1])
        yield ports
