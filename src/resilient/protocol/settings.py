"""The options that decisions depend on. `Loop` documents them."""

from dataclasses import dataclass
from typing import Literal

from resilient.errors import RESTART_CODE


@dataclass(frozen=True)
class Settings:
    grace_period: float = 0.0
    save_every_steps: int | None = None
    save_every_seconds: float | None = None
    keep: int | None = 3
    exit_code: int = RESTART_CODE
    stall_timeout: float | None = 1800.0
    rescue: bool | Literal["every_step"] = True
