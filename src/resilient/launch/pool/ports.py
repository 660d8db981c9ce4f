"""A launcher's address, and the block of ports that it and its workers use."""

import contextlib
import ipaddress
import os
import socket

import psutil

from resilient.cluster import loopback, network
from resilient.cluster.found import number, split
from resilient.errors import ConfigError

_FIRST_PORT, _LAST_PORT = 22000, 65535
_MOST_BLOCKS = 100
_NOWHERE = "192.0.2.1", "2001:db8::1"  # Reserved for examples, so only a default route fits.


def own_host() -> str:
    """The address of the default route, else that of any network, else loopback."""
    for address in _NOWHERE:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))  # For UDP this only chooses a route, and sends nothing.
            return str(probe.getsockname()[0])
    devices = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses if name in devices and devices[name].isup else ():
            if each.family == socket.AF_INET and not ipaddress.ip_address(each.address).is_loopback:
                return each.address
    return "127.0.0.1"


def block_size(workers: int) -> int:
    """Room for the launcher, and for two groups of workers."""
    return 100 * (1 + workers // 50)


def of_workers(address: str, count: int, most: int, turn: int) -> list[str]:
    """The addresses of a launcher's workers in its pool's group number `turn`.

    Each group has other ports than the last, so that a worker which was cut off or frozen doesn't
    talk to the one that has taken its peer's place.
    """
    host, port = address.rpartition(":")[0], network.port_of(address)
    first = port + 1 + turn % ((block_size(most) - 1) // most) * most
    return [f"{host}:{first + index}" for index in range(count)]


def is_free(port: int) -> bool:
    with contextlib.suppress(OSError), network.listen("", port):
        return True
    return False


def listen(host: str, workers: int) -> tuple[str, list[socket.socket]]:
    """Takes the first free block. Gives the launcher's address, and the sockets that hold the
    block, of which the first is at that address."""
    name = f"[{host}]" if host.count(":") > 1 and not host.startswith("[") else host
    if split(name, "--address")[1] is not None:
        raise ConfigError(f"--address takes no port, but is {host!r}. Set RESILIENT_PORT for that.")
    if name in ("0.0.0.0", "[::]") or not network.resolves(network.host_of(name)):
        raise ConfigError(
            f"--address is {host!r}, which names no host. Give the name or the IP address by "
            "which the other hosts reach this one."
        )
    size, local = block_size(workers), loopback.leader_address([name]) or ""
    given = os.environ.get("RESILIENT_PORT", "").strip()
    first = number({"RESILIENT_PORT": given}, "RESILIENT_PORT") if given else _FIRST_PORT
    for port in range(first, _LAST_PORT + 2 - size, size)[: _MOST_BLOCKS * bool(first)]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_free:
            # Workers listen on all addresses, so two loopback addresses can't share a block.
            places = dict.fromkeys([local, "127.0.0.1"] if local else [""])
            sockets = [unless_free.enter_context(network.listen(each, port)) for each in places]
            if all(map(is_free, range(port + 1, port + size))):
                unless_free.pop_all()
                return f"{name}:{port}", sockets
    raise ConfigError(
        f"No block of {size} ports is free from {first} on. Set RESILIENT_PORT to another start."
    )
