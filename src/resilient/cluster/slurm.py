"""The tasks of a Slurm step."""

import re

from resilient.cluster import hosts, peers
from resilient.cluster.found import Environ, Found, addresses, number
from resilient.errors import ConfigError

_NODES, _COUNTS, _TASKS = "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"
_SPECIAL_STEPS = 0xFFFFFFF0  # Ids from here up are the batch script, salloc's shell and the like.


def read(environ: Environ) -> Found | None:
    if not any(name in environ for name in (_NODES, _COUNTS, _TASKS)) or not is_step(environ):
        return None
    tasks = number(environ, _TASKS)
    if tasks > 1 and environ.get("SLURM_HET_SIZE", "1") != "1":
        raise ConfigError(
            "SLURM_HET_SIZE is set, and a heterogeneous job doesn't say which task is on which "
            "node. Set RESILIENT_HOSTS to one host a task, in the order of SLURM_PROCID."
        )
    nodes = hosts.expand_hosts(environ.get(_NODES, ""), _NODES)
    counts = _counts(environ.get(_COUNTS, ""))
    if len(counts) != len(nodes) or sum(counts) != tasks:
        raise ConfigError(
            f"{_COUNTS} is {environ[_COUNTS]}, which doesn't fit the {len(nodes)} nodes of "
            f"{_NODES} and the {tasks} tasks of {_TASKS}."
        )
    entries = [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]
    found = Found("the Slurm step", addresses(entries, _NODES, environ), _rank(environ, counts))
    peers.check(environ, found)
    return found


def is_step(environ: Environ) -> bool:
    step = environ.get("SLURM_STEP_ID", "0")
    if step.startswith("-") or step.isalpha():  # other spellings of the special ones
        return False
    return "SLURM_STEP_ID" not in environ or number(environ, "SLURM_STEP_ID") < _SPECIAL_STEPS


def doubt(environ: Environ) -> str:
    """For a worker that is alone: why that may be a mistake."""
    nodes = environ.get("SLURM_JOB_NUM_NODES", "1")
    if nodes in ("", "1"):
        return ""
    return (
        f"This Slurm job has {nodes} nodes, but this worker is alone. To train on all, start them "
        "with one srun; with one srun a node, set RESILIENT_HOSTS and RANK."
    )


def _counts(text: str) -> list[int]:
    counts: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,4})(?:\(x([0-9]{1,5})\))?", item)):
            raise ConfigError(f"{_COUNTS} must look like 2(x3),1, not {text!r}.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _rank(environ: Environ, counts: list[int]) -> int:
    """Counts node by node. That is SLURM_PROCID by default, and holds for any --distribution."""
    if "SLURM_NODEID" not in environ or "SLURM_LOCALID" not in environ:
        return _below(sum(counts), environ, "SLURM_PROCID")
    node = _below(len(counts), environ, "SLURM_NODEID")
    if "SLURM_PROCID" in environ:
        _below(sum(counts), environ, "SLURM_PROCID")
    return sum(counts[:node]) + _below(counts[node], environ, "SLURM_LOCALID")


def _below(limit: int, environ: Environ, name: str) -> int:
    if (value := number(environ, name)) >= limit:
        raise ConfigError(f"{name} is {value}, but {_COUNTS} allows only 0 to {limit - 1}.")
    return value
