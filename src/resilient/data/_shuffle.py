"""A shuffle that gives any position's record at once, in no memory.

It is our own since a run must see the same order after any upgrade, which NumPy doesn't promise.
"""

import numpy as np

_ROUNDS = 8


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's scrambling of 64 bits."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The records at `positions` of an endless run of epochs, each shuffled anew."""
    epochs, places = np.divmod(positions.astype(np.uint64), np.uint64(size))
    keys = _mix(_mix(np.array([seed % 2**64], np.uint64)) + epochs)
    # A Feistel network permutes a power of four. Applied again to whatever lands outside `size`,
    # it permutes `size`.
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    todo = np.arange(len(places))
    while todo.size:
        left, right, key = places[todo] >> half, places[todo] & mask, keys[todo]
        for _ in range(_ROUNDS):
            key = _mix(key)
            left, right = right, (left + _mix(key ^ right)) & mask
        places[todo] = (left << half) | right
        todo = todo[places[todo] >= size]
    return places.astype(np.int64)
