"""How often to save, given what it costs and what a loss would."""

import math

_ASSUMED_SECONDS_BETWEEN_LOSSES = 3600.0
_HOLD_BUDGET = 0.01  # of training time
_COPIED_BYTES_PER_SECOND = 2e9  # Each held variable is copied at its next update.
_SHORTEST, _LONGEST = 15.0, 1800.0


def save_interval(save_seconds: float, seconds_run: float, losses: int) -> float:
    """Young and Daly's interval, where `losses` attempts so far ended with no last save."""
    # One assumed loss stands in for a history, until there is one.
    between_losses = (seconds_run + _ASSUMED_SECONDS_BETWEEN_LOSSES) / (losses + 1)
    best = math.sqrt(2 * save_seconds * between_losses)
    return max(min(best, _LONGEST), _SHORTEST, 4 * save_seconds)


def hold_interval(refresh_seconds: float, size: int, age: float = math.inf) -> float:
    """The seconds between refreshes of the held copy that keep their cost within the budget.

    The first measures, taken among imports and tracing, are far too high. So they can at most
    double the `age`, which is the time from the first refresh to the last, or add a second.
    """
    measured = min(refresh_seconds / _HOLD_BUDGET, max(age, 1.0))
    return measured + size / _COPIED_BYTES_PER_SECOND / _HOLD_BUDGET
