"""Checks that the hosts of a pool run the same code on the same records, in one directory.

A launcher compares only what the script has imported by `init()`. This sees all up to the loop.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path

from resilient import hooks, inexact
from resilient.engine.engine import Engine
from resilient.errors import ConfigError
from resilient.log import listing, log, warn_once
from resilient.protocol.messages import Names
from resilient.runtime.feed import Input
from resilient.runtime.state import LiveState
from resilient.store.manifest import checksum
from resilient.store.objects import Objects, is_url

Code = dict[str, dict[str, str]]  # for one pool, the checksum of each module
_loops = itertools.count()  # A script's later loops may well be new.


def compare_code(engine: Engine, saved: Code) -> Code:
    """Gives what to save. A new pool may bring new code to a run, but one pool must keep to it."""
    if not (pooled := hooks.observer.pooled):
        return {}
    files = {name: Path(path) for name, path in hooks.observer.own_files().items()}
    mine = {name: checksum(path.read_bytes()) for name, path in files.items() if path.is_file()}
    earlier = saved.get(pooled.pool, {})
    if differing := _differing(engine, mine, earlier):
        raise ConfigError(
            "These modules are not the same on all hosts that have trained in this pool:"
            f"{listing(differing)}\nGive all hosts the same. To change the job, stop all of them "
            "and use a new --pool. The run goes on from its checkpoints."
        )
    return {pooled.pool: earlier | mine}


def compare_records(engine: Engine, state: LiveState) -> None:
    """Only reports, since machines may round differently when they prepare the same data."""
    if not hooks.observer.pooled:
        return
    objects = state.find().objects
    mine = {n: each.owner._sample() for n, each in objects.items() if isinstance(each.owner, Input)}
    if differing := _differing(engine, mine, {}):
        inexact.report(
            inexact.Reason.OTHER_INPUT,
            "THIS RUN IS NOT EXACT: data.indexed has other records on some workers than on the "
            f"rest. Give all hosts the same data files.{listing(differing)}",
        )


def _differing(engine: Engine, mine: dict[str, str], earlier: Mapping[str, str]) -> list[str]:
    """The names that have two checksums. A name that only some workers have is no difference."""
    seen = {name: {mark} for name, mark in earlier.items()}
    for each in engine.share(Names([f"{mark} {name}" for name, mark in sorted(mine.items())])):
        for mark, _, name in (line.partition(" ") for line in each.names):
            seen.setdefault(name, set()).add(mark)
    return sorted(name for name, marks in seen.items() if len(marks) > 1)


def warn_if_unshared(directory: Objects, *, is_empty: bool) -> None:
    """Workers of one group check that they share it, but hosts may never be in one group."""
    if not (pooled := hooks.observer.pooled):
        return
    if pooled.in_bucket and not is_url(directory.location):
        warn_once(
            f"The pool is in a bucket, but the run directory {directory} is a folder. Unless all "
            "hosts share that folder, the run is lost with this host. Put it in a bucket too."
        )
    if not next(_loops) and is_empty and pooled.groups > 1:
        log.warning(
            "This pool has had groups before, but %s has no checkpoint, so the run starts from "
            "step 0. If they saved any, the hosts don't share that directory.",
            directory,
        )
