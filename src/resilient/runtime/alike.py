"""Checks that all workers compute with the same statistics, vocabularies and tables."""

import base64
from collections.abc import Callable

from resilient.errors import ConfigError
from resilient.log import listing
from resilient.runtime.adapted import Statistics
from resilient.runtime.walk import Contents
from resilient.store.arrays import Array, pack, unpack

Share = Callable[[list[str]], list[list[str]]]  # gives each different list, worker 0's first


def check(found: Contents, share: Share) -> None:
    """Differences of rounding, as from adapting in another order, give way to worker 0's values."""
    adapted = found.adapted
    marks = share([f"{Array.of_object(each.get()).checksum} {n}" for n, each in adapted.items()])
    if len(marks) == 1:
        return
    differing = {mark.partition(" ")[2] for other in marks for mark in {*other} ^ {*marks[0]}}
    small = {n: adapted[n].get() for n in differing if isinstance(adapted.get(n), Statistics)}
    leaders = unpack(base64.b64decode(share([base64.b64encode(pack(small)).decode()])[0][0]))
    mine = [n for n in sorted(differing) if not (n in small and adapted[n].adopt(leaders.get(n)))]
    if refused := sorted({name for names in share(mine) for name in names}):
        raise ConfigError(
            f"These differ between the workers:{listing([found.label(n) for n in refused])}\n"
            "Adapt each layer on the same rows on every worker, and give a vocabulary in a fixed "
            "order, which a set doesn't have."
        )
    found.forget_traces()
