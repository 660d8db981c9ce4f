"""A plain list of hosts, with the rank from whatever started this process."""

import itertools
import math
import re

from resilient.cluster.found import Environ, Found, addresses, number
from resilient.cluster.peers import RANKS
from resilient.errors import ConfigError

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_GROUP = re.compile(r"\[([^\[\]:]*)\]")  # With a colon, it is an IPv6 address.
_MOST_HOSTS = 65536


def read(environ: Environ) -> Found | None:
    if "RESILIENT_HOSTS" not in environ:
        return None
    entries = expand_hosts(environ["RESILIENT_HOSTS"])
    workers = addresses(entries, "RESILIENT_HOSTS", environ)
    names = [name for name in RANKS if name in environ]
    if "SLURM_STEP_NUM_TASKS" not in environ and "SLURM_PROCID" in names:
        names.remove("SLURM_PROCID")  # A batch script has it too.
    if not names:
        if len(workers) > 1:
            raise ConfigError(
                f"RESILIENT_HOSTS lists {len(workers)} workers, but nothing says which one this "
                "is. Set RANK, or resilient run's --rank, to its place in the list, from 0."
            )
        return Found("RESILIENT_HOSTS", workers, 0)
    name, size = names[0], RANKS[names[0]]
    if size in environ and number(environ, size) != len(workers):
        raise ConfigError(
            f"{size} is {environ[size]}, but RESILIENT_HOSTS lists {len(workers)}. Give one entry "
            "a worker, repeating a host that runs several, and each worker its RANK."
        )
    if (rank := number(environ, name)) >= len(workers):
        raise ConfigError(
            f"{name} is {rank}, but RESILIENT_HOSTS lists only ranks 0 to {len(workers) - 1}. "
            "Give one entry a worker."
        )
    return Found(f"RESILIENT_HOSTS and {name}", workers, rank)


def expand_hosts(text: str, name: str = "RESILIENT_HOSTS") -> list[str]:
    """Expands Slurm's syntax, such as `n[08-10,15],r[0-1]b[0-3]`. Errors blame `name`."""
    entries = _ENTRY.findall(text)
    if not entries or re.search(r"[\[\]]", _ENTRY.sub("", text)):
        raise ConfigError(f"{name} must list hosts, as in a,b or n[1-4], not {text!r}.")
    hosts: list[str] = []
    for entry in entries:
        pieces = _GROUP.split(entry)  # text and groups by turns
        choices = [_numbers(p, name) if i % 2 else [p] for i, p in enumerate(pieces)]
        _check_count(len(hosts) + math.prod(map(len, choices)), name)
        hosts += _combine(choices)
    return hosts


def _combine(choices: list[list[str]]) -> list[str]:
    """In Slurm's order: the last group varies fastest, then the first, the second and so on."""
    stems = [""]
    for options in choices[:-2]:
        stems = [stem + option for option in options for stem in stems]
    return list(map("".join, itertools.product(stems, *choices[-2:])))


def _numbers(group: str, name: str) -> list[str]:
    numbers: list[str] = []
    for span in group.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        if not match or (last := int(match[2] or match[1])) < int(match[1]):
            raise ConfigError(f"{name} has [{group}], which is no rising range like [1-4,7].")
        _check_count(len(numbers) + last - int(match[1]), name)
        numbers += (str(n).zfill(len(match[1])) for n in range(int(match[1]), last + 1))
    return numbers


def _check_count(count: int, name: str) -> None:
    if count > _MOST_HOSTS:
        raise ConfigError(f"{name} lists more than {_MOST_HOSTS} hosts. Check its ranges.")
