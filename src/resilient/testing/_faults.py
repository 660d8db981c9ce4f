"""Faults, scheduled by where a worker is rather than by the clock."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from signal import SIGTERM

from resilient.errors import ConfigError
from resilient.hooks import PHASES


@dataclass(frozen=True)
class Fault:
    """A signal, sent once: when `worker` first reaches `phase` at `step`.

    Attributes:
        worker: The rank that sets the fault off. It waits there until the signal is sent.
        step: None for the first time that the phase is reached at any step.
        phase: "step" for the start of a step; docs/testing.md lists the others.
        signal: What to send. With None the worker hangs where it is.
        targets: The ranks that get the signal. By default, `worker`.
        delay: Seconds for which the worker goes on first, to hit a moment inside the phase.
        attempt: Holds the fault back until this attempt, counted from 0.
    """

    worker: int = 0
    step: int | None = None
    _: KW_ONLY
    phase: str = "step"
    signal: int | None = SIGTERM
    targets: Sequence[int] | None = None
    delay: float = 0.0
    attempt: int = 0
    _loop: int | None = field(default=None, repr=False)  # which of the script's loops, if not any

    def __post_init__(self) -> None:
        if self.phase not in PHASES:
            raise ConfigError(f"phase must be one of {', '.join(PHASES)}, not {self.phase!r}.")
