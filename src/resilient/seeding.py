"""Whether a script has seeded a global generator.

Importing TensorFlow draws from both of them. A warm worker skips those draws, so a seed that was
set before the import would give it other numbers. And a step that seeds one itself can be repeated.
"""

import random
import sys

_WORDS = 624  # Both are Mersenne Twisters, which renew this many words at a time.
_RENEWALS = 200  # Far more than any import draws.

States = dict[str, tuple[int, ...]]


def states() -> States:
    found = {"random": random.getstate()[1][:_WORDS]}
    if "numpy" in sys.modules:
        state = sys.modules["numpy"].random.get_state(legacy=False)["state"]
        found["numpy"] = tuple(map(int, state.get("key", ())))
    return found


def seeded_since(earlier: States) -> bool:
    return any(not follows(now, earlier.get(name, ())) for name, now in states().items())


def follows(now: tuple[int, ...], earlier: tuple[int, ...]) -> bool:
    """Whether drawing alone leads from one state to the other."""
    if len(earlier) != _WORDS:
        return False
    twister = random.Random()
    twister.setstate((3, (*earlier, _WORDS), None))
    for _ in range(_RENEWALS):
        if twister.getstate()[1][:_WORDS] == now:
            return True
        twister.getrandbits(32 * _WORDS)
    return False
