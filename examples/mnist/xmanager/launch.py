"""Trains MNIST as a JobGroup on XManager's local executor, and adds a new one after a preemption.

xmanager launch examples/mnist/xmanager/launch.py -- --python=.venv/bin/python --steps=600
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

from absl import app, flags
from xmanager import xm, xm_local

PYTHON = flags.DEFINE_string("python", "python", "The interpreter that has resilient installed.")
WORKERS = flags.DEFINE_integer("workers", 2, "The number of workers.", lower_bound=1)
DIRECTORY = flags.DEFINE_string("directory", "runs/mnist", "The run directory.")
STEPS = flags.DEFINE_integer("steps", 600, "The steps to train for.", lower_bound=1)

TRAIN = Path(__file__).resolve().parent.parent / "train.py"
RESTART_CODE = 143
FRUITLESS_STARTS = 3

# XManager tells neither a job's process id nor its exit code, and drops the whole group at the
# first failure, when others may be saving. So a shell reports both in files, and always succeeds.
REPORTER = '"$@" & echo $! >"$0.pid"; wait $!; echo $? >"$0.code"'


def job_group(shell: xm.Executable, reports: list[Path]) -> xm.JobGroup:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in reports]
        hosts = ",".join(f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    command = [PYTHON.value, str(TRAIN), f"--directory={DIRECTORY.value}", f"--steps={STEPS.value}"]
    jobs = {
        report.name: xm.Job(
            executable=shell,
            executor=xm_local.Local(),
            args=["-c", REPORTER, str(report), *command],
            env_vars={"RESILIENT_HOSTS": hosts, "RANK": str(rank)},
        )
        for rank, report in enumerate(reports)
    }
    return xm.JobGroup(**jobs)


def reported(report: Path, suffix: str) -> int | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int(report.with_suffix(suffix).read_text())
    return None


def is_bug(code: int | None) -> bool:
    """Above 128 is the restart code, or a worker that was killed."""
    return code is not None and 0 < code <= 128


async def attempt(experiment: xm.Experiment, shell: xm.Executable, stop: asyncio.Event) -> int:
    """Runs one work unit until all of its workers have ended, and gives its exit code."""
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, f"worker_{rank}") for rank in range(WORKERS.value)]
        unit = await experiment.add(job_group(shell, reports))
        ended = asyncio.ensure_future(unit.wait_until_complete())
        told = set()
        while not ended.done():
            await asyncio.wait([ended], timeout=0.2)
            codes = {report: reported(report, ".code") for report in reports}
            if stop.is_set() or any(map(is_bug, codes.values())):
                for report in set(reports) - told:
                    if codes[report] is None and (pid := reported(report, ".pid")):
                        told.add(report)
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGTERM)
        ended.result()
    bugs = filter(is_bug, codes.values())
    return next(bugs, RESTART_CODE if set(codes.values()) != {0} else 0)


def newest_step() -> str:
    manifests = Path(DIRECTORY.value).glob("step-*/manifest.json")
    return max((path.parent.stem for path in manifests), default="")


async def train() -> int | str:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with xm_local.create_experiment(experiment_title="mnist") as experiment:
        [shell] = experiment.package([xm.binary(xm_local.Local.Spec(), path="/bin/sh")])
        fruitless = 0
        while fruitless < FRUITLESS_STARTS:
            before = newest_step()
            code = await attempt(experiment, shell, stop)
            if code != RESTART_CODE or stop.is_set():
                return code
            fruitless = fruitless + 1 if newest_step() == before else 0
    return f"{FRUITLESS_STARTS} starts in a row saved no new step. The cause is above."


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Only flags are taken, not {argv[1]!r}.")
    if "://" in DIRECTORY.value:
        raise app.UsageError("This launcher looks for progress in a folder, so it takes no URL.")
    if not shutil.which(PYTHON.value):
        raise app.UsageError(f"There is no {PYTHON.value}. Name an interpreter with --python.")
    raise SystemExit(asyncio.run(train()))


if __name__ == "__main__":
    app.run(main)
