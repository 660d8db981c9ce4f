"""`resilient rollback` and `resilient copy`."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import ROOT, assert_same, checkpoints, command, count_to

import resilient
from resilient import inexact

KILLING = """
import os, sys
from resilient import cli, hooks
class Killer(hooks.Observer):
    def reached(self, phase, step=None):
        if step == at:
            os.kill(os.getpid(), 9)
at, hooks.observer = int(sys.argv.pop(1)), Killer()
cli.main()
"""


def killed_at(step, *arguments):
    code = subprocess.call([sys.executable, "-c", KILLING, str(step), *arguments])
    assert code == -signal.SIGKILL


def refusal(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "resilient", *arguments], capture_output=True, text=True
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result
    return result.stderr


def status(directory="run"):
    return json.loads(command("status", "--json", "--verify", directory))


def files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def damage(folder):
    path = max(Path(folder).rglob("d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(bytes(path.stat().st_size))


def test_a_rollback_of_a_finished_run_deletes_nothing(caplog):
    count_to(5, keep=None)
    before = files()
    assert "step-00000003, step-00000004, step-00000005" in command("rollback", "--to", "2", "run")
    assert before.items() <= files().items()
    assert status()["state"] == "rolled back"
    assert [row["step"] for row in status()["checkpoints"]] == [2, 1]
    assert count_to(4, keep=1) == 2
    assert "gone" not in caplog.text
    assert checkpoints() == ["step-00000004.1"]
    assert [row["step"] for row in status()["set_aside"]] == [5, 4, 3]
    assert status()["state"] == "finished"
    command("rollback", "--to", "5", "run")  # which undoes it
    assert checkpoints() == ["step-00000003", "step-00000004", "step-00000005"]
    assert count_to(6) == 5


@pytest.mark.parametrize("at", [3, 5])
def test_a_rollback_that_is_killed_has_not_happened(at):
    count_to(5, keep=None)
    killed_at(at, "rollback", "--to", "2", "run")
    assert resilient.load("run")["value"][0] == 5
    command("rollback", "--to", "2", "run")
    assert count_to(3) == 2


def test_what_a_rollback_refuses():
    count_to(4)
    damage("run/step-00000002")
    assert "It has steps [2, 3, 4]" in refusal("rollback", "--to", "1", "run")
    assert "checksum" in refusal("rollback", "--to", "2", "run")
    assert "whole number" in refusal("rollback", "--to", "last", "run")
    assert "--to" in refusal("rollback", "run")
    assert "holds no checkpoint" in refusal("rollback", "--to", "1", "nowhere")
    assert not Path("nowhere").exists()
    with resilient.Loop("run", {"value": tf.Variable([0] * 5000)}):
        assert "Another job is training" in refusal("rollback", "--to", "3", "run")
    assert len(checkpoints()) == 3


@pytest.mark.long
def test_two_workers_go_on_from_a_fork_and_from_a_rollback(toy, undisturbed):
    reference = undisturbed(keep_every_steps=4)
    command("copy", "--step", "4", str(reference), "run")
    for first in (4, 8):
        run = toy(keep_every_steps=4)
        assert run.attempts[0].steps == [list(range(first, 12))] * 2
        assert_same(run, reference)
        assert "gone" not in run.output
        command("rollback", "--to", "8", "run")


def test_a_copy_is_the_same_run():
    count_to(4)
    before = files()
    assert "steps [2, 3, 4]" in command("copy", "run", "moved")
    assert files() == before
    assert status("moved") == status("run")
    assert count_to(5, "moved") == 4


def test_a_fork_has_the_history_up_to_its_step():
    count_to(2, keep=None)
    for limit in (4, 6):
        with resilient.Loop("run", {"value": tf.Variable([0] * 5000)}, keep=None) as loop:
            for _ in loop.steps(limit):
                inexact.report(inexact.Reason.RANDOMNESS, f"before {limit}")
    command("copy", "--step", "4", "run", "fork")
    found = status("fork")
    assert [row["step"] for row in found["checkpoints"]] == [4]
    assert [reason["message"] for reason in found["reasons"]] == ["before 4"]


@pytest.mark.parametrize("at", [4, 3])
def test_a_copy_that_is_killed_goes_on(at):
    count_to(4)
    killed_at(at, "copy", "run", "moved")
    assert checkpoints("moved") == ["step-00000004"] * (at == 3)
    command("copy", "run", "moved")
    assert status("moved") == status("run")


def test_what_a_copy_refuses():
    count_to(4)
    count_to(4, "other")
    before = files("other")
    assert "holds another run" in refusal("copy", "run", "other")
    assert files("other") == before
    assert "both the source and the destination" in refusal("copy", "run", "./run/")
    assert "among the files" in refusal("copy", "run", "run/step-00000009")
    assert "It has steps [2, 3, 4]" in refusal("copy", "--step", "1", "run", "new")
    assert "holds no checkpoint" in refusal("copy", "nowhere", "new")
    assert not Path("new").exists()
    damage("run/step-00000003")
    assert "2 of 3 checkpoints were copied" in refusal("copy", "run", "new")
    assert checkpoints("new") == ["step-00000002", "step-00000004"]


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_every_format_are_copied_and_rolled_back(version):
    fixture = next((ROOT / f"tests/fixtures/format-{version}").rglob("step-*")).parent
    shutil.copytree(fixture, "old")
    command("copy", "old", "run")
    assert checkpoints() == checkpoints("old")
    oldest = status()["checkpoints"][-1]["step"]
    command("rollback", "--to", str(oldest), "run")
    arrays, expected = resilient.load("run"), resilient.load("old", oldest)
    assert {n: a.tobytes() for n, a in arrays.items()} == {
        n: a.tobytes() for n, a in expected.items()
    }
