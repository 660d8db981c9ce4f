"""Reaching the other workers by name."""

import socket
from collections.abc import Mapping, Sequence

from resilient.cluster.found import split

_PROXIES = "grpc_proxy", "https_proxy", "http_proxy"  # those that gRPC heeds


def host_of(address: str) -> str:
    return split(address, "The cluster")[0].strip("[]")


def port_of(address: str) -> int:
    return split(address, "The cluster")[1] or 0


def is_first_on_host(workers: Sequence[str], rank: int) -> bool:
    hosts = [address.rpartition(":")[0] for address in workers]
    return hosts.index(hosts[rank]) == rank


def resolves(host: str) -> bool:
    try:
        return bool(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        return False


def listen(host: str, port: int) -> socket.socket:
    """With an empty `host`, on all of this machine's addresses."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)


def proxy_bypass(workers: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep gRPC from sending traffic for `workers` to a proxy."""
    if not any(environ.get(name) for name in _PROXIES):
        return {}
    # Only gRPC reads no_grpc_proxy, and it then ignores no_proxy.
    before = environ.get("no_grpc_proxy", environ.get("no_proxy", ""))
    hosts = dict.fromkeys([before, "localhost", *map(host_of, workers)])
    return {"no_grpc_proxy": ",".join(filter(None, hosts))}
