"""A roll call on the leader's port, before TensorFlow takes it.

TensorFlow's own wait for peers has no limit, and holds the interpreter's lock, so that neither a
timer nor a signal handler can run. We enter it only when every worker is known to be there.
"""

import contextlib
import json
import math
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from resilient.cluster import Cluster, loopback, network
from resilient.errors import ConfigError
from resilient.log import listing, log
from resilient.protocol import limits

_POLL = 0.1
_DNS_POLL = 0.5
_LONGEST_LINE = 4096
_NAMED = 20


def time_limit(given: float | None) -> float:
    """The seconds to wait for peers: as given to `init`, or else by the environment."""
    name, value = "join_timeout", given
    if value is None:
        name = "RESILIENT_JOIN_TIMEOUT"
        text = os.environ.get(name, "").strip() or str(limits.JOIN)
        try:
            value = float(text)
        except ValueError:
            raise ConfigError(f"{name} must be a number of seconds, not {text!r}.") from None
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{name} must be a positive number, not {value!r}.")
    return value


def meet(cluster: Cluster, timeout: float, interrupt: Callable[[], None]) -> None:
    """Returns when all workers are in this function. `interrupt` is called often, and may raise."""
    start = time.monotonic()
    told = False
    unresolved = dict.fromkeys(map(network.host_of, cluster.workers), "")

    def describe(rank: int) -> str:
        address = cluster.workers[rank]
        return f"worker {rank} at {address}{unresolved.get(network.host_of(address), '')}"

    def check(missing: list[int]) -> None:
        nonlocal told
        interrupt()
        waited = time.monotonic() - start
        if waited < min(timeout, 15) or (told and waited < timeout):
            return
        names = listing([describe(rank) for rank in missing], _NAMED)
        if waited >= timeout:
            raise ConfigError(
                f"Not all workers joined within {timeout:g} s. No word from:{names}\nCheck that "
                "each was started and can reach the others, or raise init(join_timeout=...)."
            )
        told = True
        log.info("Waiting for:%s", names)

    # A pod's name may appear after the pod does, and TensorFlow fails on a name it can't resolve.
    while unresolved:
        for host in list(unresolved):
            if network.resolves(host):
                del unresolved[host]
                continue
            unresolved[host] = " (the name does not resolve)"
            check([r for r, a in enumerate(cluster.workers) if unresolved.get(network.host_of(a))])
        if unresolved:
            time.sleep(_DNS_POLL)
    (_follow if cluster.rank else _lead)(cluster, check)


def listens(address: str) -> bool:
    with contextlib.suppress(OSError), _connect(address):
        return True
    return False


def _connect(address: str) -> socket.socket:
    connection = socket.create_connection((network.host_of(address), network.port_of(address)), 2)
    if connection.getsockname() == connection.getpeername():  # A free local port can dial itself.
        connection.close()
        raise ConnectionRefusedError
    return connection


def _identity(cluster: Cluster) -> str:
    return xxhash.xxh3_64_hexdigest(" ".join(cluster.workers).encode())


def _send(connection: socket.socket, message: dict[str, object]) -> None:
    with contextlib.suppress(OSError):
        connection.sendall(json.dumps(message).encode() + b"\n")


def _lead(cluster: Cluster, check: Callable[[list[int]], None]) -> None:
    present: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        with _serve(cluster.workers) as server:
            selector.register(server, selectors.EVENT_READ)
            told = 0.0
            while missing := [r for r in range(1, len(cluster.workers)) if r not in present]:
                if time.monotonic() > told + 0.5:
                    told = time.monotonic()
                    for connection in present.values():
                        _send(connection, {"missing": missing[: _NAMED + 1]})
                check(missing)
                for key, _ in selector.select(_POLL):
                    if key.fileobj is server:
                        connection = stack.enter_context(server.accept()[0])
                        connection.settimeout(_POLL)
                        selector.register(connection, selectors.EVENT_READ, connection)
                    elif (rank := _greeting(key.data, cluster)) is not None:
                        present[rank] = key.data
                    else:  # a stranger, or a worker that has gone again
                        present = {r: c for r, c in present.items() if c is not key.data}
                        selector.unregister(key.data)
                        key.data.close()
        for connection in present.values():
            _send(connection, {"missing": []})


def _serve(workers: Sequence[str]) -> socket.socket:
    address, host = workers[0], loopback.leader_address(workers) or ""
    try:
        return network.listen(host, network.port_of(address))
    except OSError as error:
        raise ConfigError(
            f"Worker 0 can't serve at {address} ({error}). Is the port in use?"
        ) from None


def _greeting(connection: socket.socket, cluster: Cluster) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        greeting = json.loads(connection.recv(_LONGEST_LINE))
        if greeting["cluster"] != _identity(cluster):
            _send(connection, {"refused": True})
        elif greeting["rank"] in range(1, len(cluster.workers)):
            return int(greeting["rank"])
    return None


def _follow(cluster: Cluster, check: Callable[[list[int]], None]) -> None:
    missing, pause = [0], 0.005
    while True:
        # The leader of an older attempt speaks gRPC here, so it is never taken for ours.
        with contextlib.suppress(OSError, KeyError, TypeError, UnicodeError, json.JSONDecodeError):
            for message in _ask_leader(cluster):
                if "refused" in message:
                    raise ConfigError(
                        f"The leader at {cluster.workers[0]} has another list of workers than "
                        "this one. Give all the same list, and each job its own ports."
                    )
                # Kept when the leader goes: if it gave up first, it is not the one to blame.
                missing = message["missing"] if message else missing
                if not missing:
                    return
                check(missing)
        check(missing)
        time.sleep(pause)
        pause = min(pause * 1.02, 0.5)


def _ask_leader(cluster: Cluster) -> Iterator[dict[str, Any]]:
    """Yields the leader's messages, and empty ones in between, until it falls silent."""
    with _connect(cluster.workers[0]) as connection:
        connection.settimeout(_POLL)
        _send(connection, {"cluster": _identity(cluster), "rank": cluster.rank})
        heard, text = time.monotonic(), b""
        while time.monotonic() < heard + limits.ROLL_CALL_SILENCE and len(text) < _LONGEST_LINE:
            try:
                data = connection.recv(_LONGEST_LINE)
            except TimeoutError:
                yield {}
                continue
            if not data:
                return
            heard = time.monotonic()
            *lines, text = (text + data).split(b"\n")
            yield from map(json.loads, lines)
