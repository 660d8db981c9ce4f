"""Signs of other workers, held against the cluster that was found."""

from resilient.cluster.found import Environ, Found, number
from resilient.errors import ConfigError

# Each rank with its size, innermost launcher first: torchrun may itself run in a pod or a step.
LAUNCHERS = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}
RANKS = {**LAUNCHERS, "JOB_COMPLETION_INDEX": "", "SLURM_PROCID": "SLURM_STEP_NUM_TASKS"}


def check(environ: Environ, found: Found, ranks: dict[str, str] = LAUNCHERS) -> None:
    """Refuses processes that `found` doesn't account for."""
    count = len(found.workers)
    for rank, size in ranks.items():
        if size in environ and number(environ, size) not in (1, count):
            name = size
        elif rank in environ and number(environ, rank) >= count:
            name = rank
        else:
            continue
        known = f"{found.source} has {count}" if found.source else "no hosts are listed"
        written = found.source.startswith(("TF_CONFIG", "CLUSTER_SPEC", "RESILIENT_HOSTS"))
        mend = "List them all" if written else "Set RESILIENT_HOSTS to one host a worker, by rank"
        raise ConfigError(
            f"{name} is {environ[name]}, so there are several workers, but {known}. {mend}, or "
            f"unset {name} to run alone."
        )
