"""Sharing out a host's GPUs among its workers. No TensorFlow at import."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from resilient import hooks
from resilient.cluster import Cluster
from resilient.cluster.found import split
from resilient.errors import ConfigError


@dataclass(frozen=True)
class Allotment:
    gpus: range  # places among the visible ones, so always within CUDA_VISIBLE_DEVICES
    grow: bool  # whether to take memory as needed, and not all at once


def share(cluster: Cluster, visible: int, environ: Mapping[str, str]) -> Allotment:
    hosts = [_host(address) for address in cluster.workers]
    mine = hosts[cluster.rank]
    grow, pooled = hosts.count(mine) > 1, hooks.observer.pooled
    # What Slurm binds to a pool's launcher is for all of its workers.
    if not visible or (_bound_by_slurm(environ) and not pooled):
        return Allotment(range(visible), grow)
    # All workers need equally many replicas, so the fullest host sets the number. In a pool that is
    # the fullest that a host may ever be, so that the number stays as hosts come and go.
    most = pooled.most_on_a_host if pooled else max(collections.Counter(hosts).values())
    each = max(visible // most, 1)
    first = hosts[: cluster.rank].count(mine) % most * each % visible
    return Allotment(range(first, first + each), grow)


def claim(config: Any, cluster: Cluster, environ: Mapping[str, str]) -> None:
    """Applies this worker's share through `tf.config`, unless the script has made its own plan."""
    gpus = _unplanned(config)
    mine = share(cluster, len(gpus), environ)
    if len(mine.gpus) < len(gpus):
        config.set_visible_devices([gpus[index] for index in mine.gpus], "GPU")
    for gpu in gpus if mine.grow else ():
        config.set_memory_growth(gpu, True)


def check_for_nccl(config: Any) -> None:
    """NCCL fails if two workers share a GPU, which in a pool may happen only after a loss."""
    pooled = hooks.observer.pooled
    if pooled and 0 < (gpus := len(_unplanned(config))) < pooled.most_on_a_host:
        raise ConfigError(
            f"NCCL needs a GPU for each worker, but this pool may put {pooled.most_on_a_host} "
            f"workers on a host, and this host has {gpus}. Lower --workers or --total_workers, "
            'raise --min_hosts for the latter, or pass communication="ring".'
        )


def _unplanned(config: Any) -> list[Any]:
    """The host's GPUs, or none if the script has chosen among them or split one."""
    gpus = config.list_physical_devices("GPU")
    chosen = config.get_visible_devices("GPU") != gpus
    return [] if chosen or any(map(config.get_logical_device_configuration, gpus)) else gpus


def count(config: Any) -> int:
    """This worker's logical GPUs. Asking `tf.config` to list them would start the runtime."""
    visible = config.get_visible_devices("GPU")
    return sum(len(config.get_logical_device_configuration(gpu) or [gpu]) for gpu in visible)


def _host(address: str) -> str:
    host = split(address, "The cluster")[0].lower()
    return "localhost" if host == "[::1]" or host.startswith("127.") else host


def _bound_by_slurm(environ: Mapping[str, str]) -> bool:
    """Whether the visible GPUs are this task's already, and the task is one worker."""
    # From Slurm 23.11, --gpu-bind=X is the entry "gres/gpu:X" of a list that is joined by "+".
    entries = (e for e in environ.get("SLURM_TRES_BIND", "").split("+") if e.startswith("gres/gpu"))
    binding = next(entries, environ.get("SLURM_GPU_BIND", ""))
    per_task = "SLURM_GPUS_PER_TASK" in environ or "gpu" in environ.get("SLURM_TRES_PER_TASK", "")
    own = any(kind in binding for kind in ("per_task", "single", "map_gpu", "mask_gpu"))
    bound = "none" not in binding and (per_task or own)
    # With one task a node, several workers there were started by a launcher inside the task.
    counts = environ.get("SLURM_STEP_TASKS_PER_NODE", "1").split(",")
    return bound and any(count.partition("(")[0] != "1" for count in counts)
