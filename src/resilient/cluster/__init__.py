"""Who the workers are, read from the environment. No network and no TensorFlow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from resilient import hooks
from resilient.cluster import hosts, kubernetes, peers, sagemaker, slurm, tf_config
from resilient.cluster.found import Found, Reader

# In order of precedence: what was written for this process comes before what a scheduler implies.
_READERS: tuple[Reader, ...] = (
    tf_config.read,
    tf_config.read_vertex,
    hosts.read,
    sagemaker.read,
    slurm.read,
    kubernetes.read,
)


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
    _evaluator: bool = field(default=False, repr=False)
    _source: str = field(default="", repr=False, compare=False)

    @property
    def is_chief(self) -> bool:
        return self.rank == 0 and not self._evaluator

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> "Cluster":
        """Reads the cluster from `environ`, by default this process's environment."""
        given = os.environ if environ is None else environ
        # Templates leave a variable empty to mean that it isn't set.
        settings = {name: value.strip() for name, value in given.items() if value.strip()}
        found = next(filter(None, (read(settings) for read in _READERS)), None)
        found = found or Found("", cls.workers, 0)
        # A scheduler's ranks count a pool's hosts, of which only one may be left.
        if len(found.workers) == 1 and not (found.evaluator or hooks.observer.pooled):
            peers.check(
                settings, found, peers.RANKS if slurm.is_step(settings) else peers.LAUNCHERS
            )
        return cls(found.workers, found.rank, found.chief_job, found.evaluator, found.source)
