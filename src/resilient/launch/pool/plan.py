"""How many hosts a pool's group may have, and how many workers each of them runs."""

import math
from dataclasses import dataclass

from resilient.errors import ConfigError
from resilient.hooks import Pooled


@dataclass(frozen=True)
class Plan:
    min_hosts: int
    max_hosts: int
    workers: int = 1  # on each host, unless there is a total
    total_workers: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_hosts <= self.max_hosts:
            raise ConfigError(
                f"--min_hosts is {self.min_hosts} and --max_hosts {self.max_hosts}. The first must "
                "be 1 or more, and the second no less than the first."
            )
        if self.total_workers is not None and self.total_workers < self.min_hosts:
            raise ConfigError(
                f"{self.total_workers} workers can't be dealt over {self.min_hosts} hosts. Raise "
                "--total_workers, or lower --min_hosts."
            )

    @property
    def most_hosts(self) -> int:
        """A host for which no worker is left waits as a spare."""
        return min(self.max_hosts, self.total_workers or self.max_hosts)

    @property
    def most_on_a_host(self) -> int:
        total = self.total_workers
        return math.ceil(total / self.min_hosts) if total else self.workers

    def deal(self, hosts: int) -> list[int]:
        """The number of workers on each host. The last get any extra, as the first has to lead."""
        each, extra = divmod(self.total_workers or self.workers * hosts, hosts)
        return [each] * (hosts - extra) + [each + 1] * extra

    def pooled(self, pool: str, epoch: int, hosts: int) -> Pooled:
        counts = range(self.min_hosts, self.most_hosts + 1)
        sizes = sorted({self.total_workers or self.workers * count for count in counts})
        return Pooled(pool, epoch, hosts, sizes, self.most_on_a_host)
