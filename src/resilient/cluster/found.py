"""What every platform's reader returns, and the parsing that they share."""

import collections
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from resilient.errors import ConfigError

Environ = Mapping[str, str]

_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|\w[\w.-]*)(?::([0-9]{1,5}))?", re.ASCII)
_DEFAULT_PORT = 21000
_LAST_PORT = 65535


@dataclass(frozen=True)
class Found:
    source: str
    workers: tuple[str, ...]
    rank: int
    chief_job: bool = False
    evaluator: bool = False


# None means "not my platform". A description that is there but unusable raises ConfigError.
Reader = Callable[[Environ], Found | None]


def number(environ: Environ, name: str) -> int:
    if name not in environ:
        raise ConfigError(f"{name} is not set, though the rest of the cluster's description is.")
    if not re.fullmatch(r"[0-9]{1,18}", environ[name]):
        raise ConfigError(f"{name} must be a whole number, 0 or more, not {environ[name]!r}.")
    return int(environ[name])


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConfigError(f"{name} is not valid JSON ({error}): {text}") from None


def split(entry: object, name: str) -> tuple[str, int | None]:
    """The host and port of `host` or `host:port`."""
    match = _ADDRESS.fullmatch(entry) if isinstance(entry, str) else None
    if not match or (match[2] and int(match[2]) > _LAST_PORT):
        raise ConfigError(f'{name} has {entry!r}, which is not a valid "host:port".')
    return match[1], int(match[2]) if match[2] else None


def addresses(entries: Sequence[object], name: str, environ: Environ) -> tuple[str, ...]:
    """Gives the base port plus its rank to each entry with no port: two names may be one host."""
    base, workers = _base_port(environ), []
    for rank, entry in enumerate(entries):
        host, port = split(entry, name)
        if port is None and not 0 < (port := base + rank) <= _LAST_PORT:
            raise ConfigError(f"Worker {rank} would get port {port}. Set another RESILIENT_PORT.")
        workers.append(f"{host}:{port}")
    check_distinct(workers, name)
    return tuple(workers)


def check_distinct(workers: Sequence[str], name: str) -> None:
    for address, count in collections.Counter(workers).items():
        if count > 1:
            raise ConfigError(f"{name} has {address} {count} times. Addresses must be distinct.")
        if len(workers) > 1 and not split(address, name)[1]:
            raise ConfigError(f"{name} has {address}, but peers can't find port 0. Choose a port.")


def _base_port(environ: Environ) -> int:
    if "RESILIENT_PORT" in environ:
        return number(environ, "RESILIENT_PORT")
    if "SLURM_JOB_ID" not in environ:
        return _DEFAULT_PORT
    # Slurm's jobs share nodes. These strides put jobs and steps with nearby ids far apart, below
    # the ports that Linux hands to clients. A host list may span several steps.
    one_step = "SLURM_STEP_ID" in environ and "RESILIENT_HOSTS" not in environ
    step = number(environ, "SLURM_STEP_ID") if one_step else 0
    return 10000 + (number(environ, "SLURM_JOB_ID") * 12361 + step * 8283) % 20000
