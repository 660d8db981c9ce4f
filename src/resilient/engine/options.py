"""A loop's options, checked."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from resilient.errors import ConfigError
from resilient.notices.sources import CHOICES, Choice, is_choice
from resilient.protocol.settings import Settings
from resilient.store.keeping import Best


@dataclass(frozen=True)
class Options(Settings):
    """See `Loop`."""

    keep_every_steps: int | None = None
    keep_best: Best | None = None
    notices: Sequence[Choice] = ()
    may_change: Sequence[str] = ()
    on_inexact: Literal["warn", "stop"] = "warn"

    def __post_init__(self) -> None:
        self._check("grace_period", "seconds, 0 or more", is_number(self.grace_period, 0))
        for name in ("save_every_steps", "keep", "keep_every_steps"):
            count = getattr(self, name)
            self._check(
                name, "a whole number above 0, or None", count is None or is_count(count, 1)
            )
        seconds = self.save_every_seconds
        self._check("save_every_seconds", "above 0", seconds is None or is_number(seconds, 1e-9))
        stall, rescue = self.stall_timeout, self.rescue
        self._check("stall_timeout", "above 0, or None", stall is None or is_number(stall, 1e-9))
        valid = isinstance(rescue, bool) or rescue == "every_step"
        self._check("rescue", 'True, False or "every_step"', valid)
        match self.keep_best:
            case None | (str(), "min" | "max"):
                pass
            case _:
                self._check("keep_best", 'a name and "min" or "max", as in ("loss", "min")', False)
        self._check(
            "exit_code",
            "from 2 to 255, since 0 means finished and 1 failed",
            is_count(self.exit_code, 2) and self.exit_code < 256,
        )
        self._check(
            "notices",
            CHOICES,
            isinstance(self.notices, list | tuple) and all(map(is_choice, self.notices)),
        )
        names = self.may_change
        valid = isinstance(names, list | tuple) and all(isinstance(n, str) and n for n in names)
        self._check("may_change", 'a list of names in state, such as ["optimizer"]', valid)
        self._check("on_inexact", '"warn" or "stop"', self.on_inexact in ("warn", "stop"))

    def _check(self, name: str, expected: str, valid: bool) -> None:
        if not valid:
            raise ConfigError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


def is_number(value: Any, least: float) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and least <= value < math.inf


def is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and is_number(value, least)
