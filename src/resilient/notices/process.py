"""The age of this process, which for a forked one counts from the fork."""

import os
import time
from pathlib import Path

_first_seen = time.monotonic()


def age() -> float:
    known = time.monotonic() - _first_seen
    try:
        # The command's name, in brackets, may hold spaces.
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, ValueError, IndexError):
        return known
    if not ticks:  # Sandboxes leave it out.
        return known
    # The kernel rounds down.
    started = (ticks + 1) / os.sysconf("SC_CLK_TCK")
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started, known)


def _forked() -> None:
    global _first_seen
    _first_seen = time.monotonic()


os.register_at_fork(after_in_child=_forked)
