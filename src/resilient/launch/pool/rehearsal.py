"""Runs the script up to its first call of ours, to learn what it imports and whether it can."""

import dataclasses
import signal

from resilient.errors import RESTART_CODE
from resilient.launch.launcher import Launcher
from resilient.launch.process import Message, Parent
from resilient.launch.supervisor import INTERRUPTED_CODE, Supervisor, describe
from resilient.launch.worker import Request


class Rehearsal(Supervisor):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher.argv, 1)
        self.files: dict[str, str] = {}  # those of the script and its own modules, by module
        self._launcher, self._got_there = launcher, False
        self.inbox = launcher.inbox  # where its signals arrive
        self._lines: list[Message] = []

    def run(self) -> int | None:  # type: ignore[override]
        """Gives the launcher's exit code, unless all went well."""
        [code] = self.attempt().codes.values()
        if self.stopping:
            return INTERRUPTED_CODE if signal.SIGINT in self.signals else RESTART_CODE
        if self._got_there:
            return None
        for line in self._lines:  # Otherwise the workers will print the same.
            self._launcher.screen.heard(0, line)
        self._launcher.say(
            f"The script ended ({describe(code)}) before it called resilient.init() or opened a "
            "loop. This host has not joined the pool."
        )
        return code if code >= 0 else 1

    def parent(self) -> Parent:
        return self._launcher.parent()

    def request(self, rank: int, plain: Request) -> Request:
        return dataclasses.replace(self._launcher.request(rank, plain), rehearse=True)

    def heard(self, rank: int, message: Message) -> None:
        self._launcher.starter.heard(rank, message)
        if message["event"] == "line":
            self._lines.append(message)
        elif message["event"] == "rehearsed":
            self._got_there, self.files = True, message["files"]
