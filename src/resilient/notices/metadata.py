"""Requests to a VM's metadata server. `http.client` uses no proxy and follows no redirect."""

import contextlib
import http.client
import socket
import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from resilient.errors import ConfigError

_SECONDS = 3.0
_MAX_BYTES = 1 << 20


class StatusError(OSError):
    def __init__(self, status: int, path: str) -> None:
        super().__init__(f"HTTP status {status} for {path}")
        self.status = status


class Server:
    def __init__(self, environ: Mapping[str, str], default: str, *variables: str) -> None:
        """The first of `variables` that is set replaces the `default` address."""
        variable = next((name for name in variables if environ.get(name)), "")
        address = environ[variable] if variable else default
        try:
            url = urlsplit(address if "://" in address else f"http://{address}")
            self.address = url.hostname or "", url.port or 80
            valid = url.scheme == "http" and url.hostname and not url.path.strip("/")
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError(f"{variable} must be like http://host:port, not {address!r}.")

    def request(
        self, method: str, path: str, headers: Mapping[str, str], seconds: float | None = None
    ) -> str:
        """The body of a 200 reply, within `seconds`."""
        seconds = seconds or _SECONDS
        connection = http.client.HTTPConnection(*self.address, timeout=seconds)
        with contextlib.closing(connection):
            connection.connect()
            # The socket's own limit is for each read, and a reply may trickle.
            limit = threading.Timer(seconds, _cut, [connection.sock])
            limit.daemon = True
            limit.start()
            try:
                connection.request(method, path, headers=headers)
                with connection.getresponse() as reply:
                    if reply.status != 200:
                        raise StatusError(reply.status, path)
                    return reply.read(_MAX_BYTES).decode().strip()
            finally:
                limit.cancel()


def _cut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
