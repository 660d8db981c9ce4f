"""How often to save, given what it costs and what a loss would."""

import math

_ASSUMED_SECONDS_BETWEEN_LOSSES = 3600.0
_SHORTEST, _LONGEST = 15.0, 1800.0


def save_interval(save_seconds: float, seconds_run: float, losses: int) -> float:
    """Young and Daly's interval, where `losses` attempts so far ended with no last save."""
    # One assumed loss stands in for a history, until there is one.
    between_losses = (seconds_run + _ASSUMED_SECONDS_BETWEEN_LOSSES) / (losses + 1)
    best = math.sqrt(2 * save_seconds * between_losses)
    return max(min(best, _LONGEST), _SHORTEST, 4 * save_seconds)
