"""The addresses of a launcher's workers, and of their peers."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator

from resilient.cluster import Cluster
from resilient.cluster.found import check_distinct, split
from resilient.protocol import limits


class Placement:
    def __init__(self, workers: int, launchers: Cluster | None = None) -> None:
        """Each entry of `launchers` is a launcher with `workers` workers."""
        self._launchers = launchers = launchers or Cluster()
        self.several_hosts = len(launchers.workers) > 1
        self.ranks = range(launchers.rank * workers, (launchers.rank + 1) * workers)

    @contextlib.contextmanager
    def configs(self) -> Iterator[list[dict[str, str]]]:
        """For one attempt: what to add to each worker's environment."""
        if self._launchers._evaluator:
            yield [{} for _ in self.ranks]
        elif self.several_hosts:
            name = "RESILIENT_JOIN_TIMEOUT"
            patience = {name: os.environ.get(name, f"{limits.REJOIN:g}")}
            yield [config | patience for config in self._describe(self._spread())]
        else:
            with _reserved_ports(len(self.ranks)) as ports:
                yield self._describe([f"127.0.0.1:{port}" for port in ports])

    def _spread(self) -> list[str]:
        """A launcher's workers count up from its port."""
        count = len(self.ranks)
        places = [split(address, "The list of hosts") for address in self._launchers.workers]
        # Default ports count up by one, so each has to move past the workers before it.
        default = len({(port or 0) - number for number, (_, port) in enumerate(places)}) == 1
        addresses = [
            f"{host}:{(port or 0) + default * number * (count - 1) + index}"
            for number, (host, port) in enumerate(places)
            for index in range(count)
        ]
        check_distinct(addresses, f"The list of hosts, with {count} ports from each entry's,")
        return addresses

    def _describe(self, addresses: list[str]) -> list[dict[str, str]]:
        tasks = ({"type": "worker", "index": rank} for rank in self.ranks)
        configs = ({"cluster": {"worker": addresses}, "task": task} for task in tasks)
        return [{"TF_CONFIG": json.dumps(config)} for config in configs]


class Dealt(Placement):
    """For a pool, which gives each group's addresses."""

    def __init__(self, addresses: list[str], ranks: range) -> None:
        self._addresses, self.ranks = addresses, ranks
        self.several_hosts = len(addresses) > len(ranks)

    @contextlib.contextmanager
    def configs(self) -> Iterator[list[dict[str, str]]]:
        yield self._describe(self._addresses)


@contextlib.contextmanager
def _reserved_ports(count: int) -> Iterator[list[int]]:
    """Free ports, bound but not listening: a worker can take one, and nothing else is given it."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(count):
            reservation = stack.enter_context(socket.socket())
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("", 0))
            ports.append(reservation.getsockname()[1])
        yield ports
