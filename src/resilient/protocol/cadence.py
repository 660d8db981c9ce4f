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


def hold_interval(snapshot_seconds: float, size: int, step_seconds: float, current: int) -> int:
    """The steps between refreshes of the held state that keep their cost within the budget.

    It is a power of two, so that workers agree on most refreshes even while it changes.
    """
    cost = snapshot_seconds + size / _COPIED_BYTES_PER_SECOND
    least = max(cost / (_HOLD_BUDGET * max(step_seconds, 1e-6)), 1)
    if least <= current < 3 * least:  # Noise shouldn't cost a round of agreement.
        return current
    return int(2 ** math.ceil(math.log2(least)))
