"""Tells whether a process that wrote down its identity still runs. Only its own host can tell."""

import os
import socket
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    host: str
    space: str  # where `pid` has its meaning: one boot of one machine, and a container on it
    pid: int
    started: str

    @classmethod
    def this(cls) -> "Process":
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            space, started = f"{boot} {os.readlink('/proc/self/ns/pid')}", _status(os.getpid())[1]
        except OSError:
            space = started = ""
        return cls(socket.gethostname(), space, os.getpid(), started)

    def runs(self) -> bool | None:
        """None if that can't be seen from here, or if the process is stopped."""
        if not self.space or self[:2] != Process.this()[:2]:
            return None
        try:
            os.getpgid(self.pid)  # /proc may hide other users' processes.
            state, started = _status(self.pid)
        except ProcessLookupError:
            return False
        except OSError:
            return None
        if started != self.started or state in "ZX":
            return False
        return None if state in "Tt" else True


def _status(pid: int) -> tuple[str, str]:
    """The state, and the start in clock ticks."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
