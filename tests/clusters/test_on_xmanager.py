"""examples/mnist/xmanager, on XManager's local executor."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import events
from mnist_runs import AWKWARD, ENDLESS, EXAMPLE, assert_undisturbed, wait_for

pytestmark = pytest.mark.clusters

LOG = Path("launcher.log")


@pytest.fixture
def launch(tools, tmp_path):
    launchers = []

    def start(*flags, python=sys.executable):
        command = [tools / "xmanager/bin/xmanager", "launch", EXAMPLE / "xmanager/launch.py", "--"]
        with LOG.open("w") as log:
            launcher = subprocess.Popen(
                [*command, f"--python={python}", *flags],
                env={**os.environ, "HOME": str(tmp_path)},  # for XManager's database
                stdout=log,
                stderr=log,
            )
        launchers.append(launcher)
        return launcher

    yield start
    for launcher in launchers:
        launcher.terminate()
        launcher.wait(300)
    print(LOG.read_text())


def test_a_preemption_then_a_stop_then_the_end(launch, tmp_path):
    run = tmp_path / AWKWARD
    launcher = launch(f"--directory={run}", ENDLESS)

    def trains(starts):
        wait_for(lambda: len(events("train", run)) >= starts or launcher.poll() is not None)
        assert len(events("train", run)) == starts

    trains(1)
    children = psutil.Process(launcher.pid).children(recursive=True)
    workers = [child for child in children if child.cmdline()[:1] == [sys.executable]]
    assert len(workers) == 2
    workers[1].terminate()
    trains(2)
    launcher.terminate()
    assert launcher.wait(300) == 143
    assert [event["workers"] for event in events("start", run)] == [2, 2]

    steps = events("exit", run)[-1]["step"] + 20
    assert launch(f"--directory={run}", f"--steps={steps}").wait(300) == 0
    assert_undisturbed(run)


@pytest.mark.parametrize(
    "body, code, starts",
    [("[ $RANK = 1 ] && exit 7; exec sleep 900", 7, 1), ("kill -KILL $$", 1, 3)],
    ids=["a bug on one worker", "deaths without progress"],
)
def test_it_gives_up(launch, tmp_path, body, code, starts):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n[ $RANK = 1 ] && echo >>starts\n{body}\n")
    python.chmod(0o755)
    assert launch(python=python).wait(300) == code
    assert Path("starts").read_text() == "\n" * starts
