"""The package's logger."""

import logging

from absl import logging as absl_logging

# absl's handler on a logger of our own: raising absl's verbosity would bury us in Orbax's lines.
log = logging.getLogger("resilient")
log.addHandler(absl_logging.get_absl_handler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def listing(lines: list[str], limit: int = 20) -> str:
    """Formats `lines` as an indented list for a message, cut after `limit` of them."""
    more = [f"... and {len(lines) - limit} more"] if len(lines) > limit else []
    return "".join(f"\n  {line}" for line in lines[:limit] + more)
