"""Hosts that keep failing. Epochs hold the counts, and each launcher times them by its clock."""

from collections.abc import Iterable

from resilient.protocol import limits
from resilient.protocol.membership.records import Host

OUT = 3  # With this many, a host is kept out.


def seconds_out(count: int) -> float:
    if count < OUT:
        return 0.0
    return min(limits.KEPT_OUT * 2.0 ** min(count - OUT, 32), limits.KEPT_OUT_AT_MOST)


class Strikes:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, float]] = {}  # each count, and when we learned of it

    def learn(self, counts: dict[str, int], now: float) -> list[str]:
        """Gives the addresses that are kept out from now on."""
        news = {a: (n, now) for a, n in counts.items() if self._seen.get(a, (0, now))[0] != n}
        self._seen = {address: news.get(address) or self._seen[address] for address in counts}
        return [address for address, (count, _) in news.items() if count >= OUT]

    def keeps_out(self, host: Host, now: float) -> bool:
        count, since = self._seen.get(host.address, (0, now))
        return now < since + seconds_out(count)

    def next(
        self, now: float, proved: Iterable[Host], failed: Iterable[Host], *, at_once: bool = False
    ) -> dict[str, int]:
        """The counts for the next epoch. `proved` have trained for long enough to start afresh."""
        counts = {a: n for a, (n, since) in self._seen.items() if now < since + limits.FORGOTTEN}
        for host in proved:
            counts.pop(host.address, None)
        for host in failed:
            counts[host.address] = max(counts.get(host.address, 0) + 1, OUT * at_once)
        return counts
