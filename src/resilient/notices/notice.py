"""A warning that this worker will be stopped."""

import time
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Notice:
    source: str
    seconds_left: float | None = None  # None: the source doesn't know, so the grace period applies
    received: float = field(default_factory=time.monotonic)
    signalled: bool = False  # If so, our subprocesses may have got the signal too.
