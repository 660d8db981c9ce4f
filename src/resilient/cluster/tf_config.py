"""TF_CONFIG, and Vertex AI's CLUSTER_SPEC, which has the same shape with other names for jobs."""

import re
from typing import Any

from resilient.cluster.found import Environ, Found, check_distinct, parse_json, split
from resilient.errors import ConfigError

_ROLES = {"master": "chief", **{role: role for role in ("chief", "worker", "ps", "evaluator")}}
_POOLS = {f"workerpool{n}": role for n, role in enumerate(("chief", "worker", "ps", "evaluator"))}


def read(environ: Environ) -> Found | None:
    return _read(environ, "TF_CONFIG", _ROLES)


def read_vertex(environ: Environ) -> Found | None:
    return _read(environ, "CLUSTER_SPEC", _POOLS | _ROLES)


def _read(environ: Environ, name: str, roles: dict[str, str]) -> Found | None:
    config = parse_json(environ.get(name, "{}"), name)
    if config == {}:
        return None
    task = _object(config, "task", name)
    job = task.get("type")
    evaluator = isinstance(job, str) and roles.get(job) == "evaluator"
    jobs = {} if evaluator and "cluster" not in config else _object(config, "cluster", name)
    for listed, entries in jobs.items():
        _check_job(f"{name}: cluster.{listed}", roles.get(listed), entries)
    chiefs, others = (
        [address for listed in jobs if roles.get(listed) == role for address in jobs[listed]]
        for role in ("chief", "worker")
    )
    if len(chiefs) > 1:
        raise ConfigError(f"{name}: cluster may have one chief or master, not {chiefs}.")
    check_distinct(chiefs + others, f"{name}: cluster")
    if evaluator:
        return Found(name, ("localhost:0",), 0, evaluator=True)
    if not isinstance(job, str) or not jobs.get(job):
        present = sorted(listed for listed in jobs if jobs[listed])
        raise ConfigError(f"{name}: task.type is {job!r}, but cluster has {present}.")
    index = str(task.get("index", 0 if len(jobs[job]) == 1 else "missing"))
    if not re.fullmatch(r"[0-9]{1,18}", index) or int(index) >= len(jobs[job]):
        raise ConfigError(f"{name}: task.index is {index}; cluster.{job} has {len(jobs[job])}.")
    workers = (*chiefs, *others)
    return Found(name, workers, workers.index(jobs[job][int(index)]), bool(chiefs))


def _object(config: Any, key: str, name: str) -> dict[str, Any]:
    if not isinstance(config, dict) or not isinstance(config.get(key), dict):
        raise ConfigError(f'{name} needs a "{key}" object.')
    return config[key]


def _check_job(field: str, role: str | None, entries: Any) -> None:
    if entries == []:
        return
    if role == "ps":
        raise ConfigError(
            f"{field} is not supported: with parameter servers, workers share no step at which "
            "all could stop and save. Remove that job, or make its machines workers."
        )
    if role is None:
        raise ConfigError(f'{field} is not supported. Use "chief", "worker" and "evaluator".')
    if not isinstance(entries, list) or any(split(entry, field)[1] is None for entry in entries):
        raise ConfigError(f'{field} must be a list of "host:port", with every task in it.')
