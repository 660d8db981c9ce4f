"""Comparing an interrupted run with an undisturbed one."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from resilient.errors import CheckpointError
from resilient.log import listing
from resilient.runtime.read_ahead import without_read_ahead
from resilient.store import run as run_directory
from resilient.store.arrays import Array
from resilient.store.read import check_files, fetch
from resilient.testing._faults import Fault
from resilient.testing._run import Run, run

Key = tuple[str, int]


def differences(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> list[str]:
    """The names whose bits differ, on any worker, between two runs' newest checkpoints.

    If the checkpoints are of different steps, the list starts with "step". The insides of
    `tf.data` iterators aren't compared, as timing decides how far they have read ahead.
    """
    (step, arrays), (other_step, others) = final_state(first), final_state(second)
    a, b = (
        {key: without_read_ahead(array).fingerprint for key, array in each.items()}
        for each in (arrays, others)
    )
    names = sorted({name for (name, _), _ in a.items() ^ b.items()})
    return names if step == other_step else ["step", *names]


def final_state(directory: str | os.PathLike[str]) -> tuple[int, dict[Key, Array]]:
    """The step of the newest checkpoint, and each worker's value of each array in it."""
    found = run_directory.checkpoints(run_directory.resolve(directory))
    if not found:
        raise CheckpointError(f"{directory} holds no checkpoint. Does the script use resilient?")
    manifest = found[0].manifest()
    check_files(found[0], manifest)
    arrays: dict[Key, Array] = {}
    for rank in range(manifest.workers):
        read = fetch(found[0], manifest.entries_of(rank))
        arrays |= {(name, rank): array for name, array in read.items()}
    return manifest.step, arrays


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
