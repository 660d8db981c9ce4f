"""Comparing an interrupted run with an undisturbed one."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resilient.errors import CheckpointError
from resilient.log import listing
from resilient.runtime.read_ahead import without_read_ahead
from resilient.store import run as run_directory
from resilient.store.arrays import Array
from resilient.store.read import check_files, fetch
from resilient.testing._faults import Fault
from resilient.testing._run import Run, run


class Final(NamedTuple):
    """One worker's state at the end of a loop."""

    step: int
    values: dict[str, Any]
    trainable: Sequence[str] = ()
    strays: Sequence[str] = ()  # the names, among `values`, of variables that are not in state


def differences(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> list[str]:
    """The names whose bits differ, on any worker, between two runs' newest checkpoints.

    If the checkpoints are of different steps, the list starts with "step". The insides of
    `tf.data` iterators aren't compared, as timing decides how far they have read ahead.
    """
    return differing(_finals(first), _finals(second))


def _finals(directory: str | os.PathLike[str]) -> dict[int, Final]:
    found = run_directory.checkpoints(run_directory.resolve(directory))
    if not found:
        raise CheckpointError(f"{directory} holds no checkpoint. Does the script use resilient?")
    manifest = found[0].manifest()
    check_files(found[0], manifest)
    parts = (fetch(found[0], manifest.entries_of(rank)) for rank in range(manifest.workers))
    values = ({n: without_read_ahead(array).value() for n, array in p.items()} for p in parts)
    return {rank: Final(manifest.step, each) for rank, each in enumerate(values)}


def differing(a: Mapping[Any, Final], b: Mapping[Any, Final], tolerance: float = 0) -> list[str]:
    names: set[str] = set()
    for key in a.keys() | b.keys():
        mine, theirs = (run[key].values if key in run else {} for run in (a, b))
        names |= mine.keys() ^ theirs.keys()
        names |= {n for n in mine.keys() & theirs if not _alike(mine[n], theirs[n], tolerance)}
    same_step = all(a[key].step == b[key].step for key in a.keys() & b.keys())
    return ["step"] * (not same_step) + sorted(names)


def least_tolerance(a: Mapping[Any, Final], b: Mapping[Any, Final], skip: Collection[str]) -> float:
    """That with which the arrays of floats in two runs would count as equal, apart from `skip`."""
    gaps = [0.0]
    for key in a.keys() & b.keys():
        for name in (a[key].values.keys() & b[key].values.keys()).difference(skip):
            x, y = a[key].values[name], b[key].values[name]
            if _is_float(x) and _is_float(y) and np.shape(x) == np.shape(y):
                x, y = (np.asarray(each).astype(complex) for each in (x, y))
                finite = np.isfinite(x) & np.isfinite(y)
                gaps.append(np.max(abs(x[finite] - y[finite]) / (1 + abs(y[finite])), initial=0))
    return float(max(gaps))


def _is_float(value: Any) -> bool:
    kinds = float | np.ndarray | np.generic
    return isinstance(value, kinds) and np.asarray(value).dtype.kind in "fcV"


def _alike(a: Any, b: Any, tolerance: float) -> bool:
    if tolerance and type(a) is type(b):
        if isinstance(a, dict):
            return a.keys() == b.keys() and all(_alike(a[key], b[key], tolerance) for key in a)
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(_alike, a, b, [tolerance] * len(a)))
        if _is_float(a):
            x, y = (np.asarray(each).astype(complex) for each in (a, b))
            return x.shape == y.shape and np.allclose(x, y, tolerance, tolerance, equal_nan=True)
    one, other = (Array.of(v) if isinstance(v, np.ndarray) else Array.of_object(v) for v in (a, b))
    return one.fingerprint == other.fingerprint


def assert_resumes(
    script: str | os.PathLike[str],
    args: Sequence[object] = (),
    *,
    faults: Sequence[Fault],
    **options: Any,
) -> Run:
    """Runs a script undisturbed and under `faults`, and asserts that both end with the same bits.

    Both runs use scratch directories. `options` are those of `run`. Returns the interrupted run.
    """
    with tempfile.TemporaryDirectory(prefix="resilient-") as scratch:
        for name, schedule in [("undisturbed", ()), ("interrupted", faults)]:
            directory = Path(scratch, name, "run")
            result = run(script, args, faults=schedule, directory=directory, **options)
            if result.exit_code:
                raise AssertionError(
                    f"The {name} run ended with code {result.exit_code}.\n{result.output}"
                )
        if problem := result._moving_directory():
            raise AssertionError(f"In the interrupted run, {problem}")
        # A script may have several loops, each with a directory.
        folders = sorted(path.name for path in Path(scratch).glob("undisturbed/*")) or ["run"]
        for folder in folders:
            pair = (Path(scratch, name, folder) for name in ("undisturbed", "interrupted"))
            if names := differences(*pair):
                raise AssertionError(
                    f"The interrupted run ended with other values:{listing(names)}"
                )
    return result
