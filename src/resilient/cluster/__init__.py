"""Who the workers are, read from the environment. No network and no TensorFlow."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from resilient.errors import ConfigError


@dataclass(frozen=True)
class Cluster:
    """The workers of a job.

    Attributes:
        workers: Each one's `host:port`, in rank order. A process on its own has `localhost:0`.
        rank: This process's place among them.
    """

    workers: tuple[str, ...] = ("localhost:0",)
    rank: int = 0
    # Whether rank 0 is the job "chief", as scripts that read the strategy's task type expect.
    _chief_job: bool = field(default=False, repr=False, compare=False)

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> "Cluster":
        """Reads the cluster from `environ`, by default this process's environment."""
        text = (os.environ if environ is None else environ).get("TF_CONFIG", "").strip()
        try:
            config = json.loads(text or "{}")
        except ValueError as error:
            raise ConfigError(f"TF_CONFIG is not valid JSON ({error}): {text}") from None
        return cls() if config == {} else _from_tf_config(config)


def _from_tf_config(config: Any) -> Cluster:
    for key in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(key), dict):
            raise ConfigError(f'TF_CONFIG needs a "{key}" object.')
    jobs, task = config["cluster"], config["task"]
    for job, addresses in jobs.items():
        if job not in ("chief", "worker"):
            raise ConfigError(
                f'TF_CONFIG: cluster.{job} is not supported. Use "chief" and "worker".'
            )
        if not isinstance(addresses, list) or not all(
            isinstance(a, str) and re.fullmatch(r"\S+:\d+", a) for a in addresses
        ):
            raise ConfigError(f'TF_CONFIG: cluster.{job} must be a list of "host:port".')
    chiefs = jobs.get("chief", [])
    workers = (*chiefs, *jobs.get("worker", []))
    if len(chiefs) > 1 or len(set(workers)) < len(workers):
        raise ConfigError("TF_CONFIG: cluster needs distinct addresses and at most one chief.")
    job, index = task.get("type"), str(task.get("index"))
    if not isinstance(job, str) or job not in jobs:
        raise ConfigError(f"TF_CONFIG: task.type is {job!r}, but cluster has {sorted(jobs)}.")
    if not index.isdecimal() or int(index) >= len(jobs[job]):
        raise ConfigError(f"TF_CONFIG: task.index is {index}; cluster.{job} has {len(jobs[job])}.")
    return Cluster(workers, int(index) + (len(chiefs) if job == "worker" else 0), bool(chiefs))
