"""`resilient drill`. Most cases run in this process, on the harness's warm workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags
from helpers import SCRIPTS, TOY

from resilient import ResilientError
from resilient.cli import drill as command
from resilient.testing._drill import Pass
from resilient.testing._run import Harness


@pytest.fixture
def drill(monkeypatch, capsys):
    monkeypatch.setattr(Pass, "parent", Harness.parent)

    def run(*arguments):
        values = flags.FlagValues()
        values.set_gnu_getopt(False)
        command.define(values)
        code = command.main(values, values(["drill", *map(str, arguments)])[1:])
        return code, capsys.readouterr().out

    return run


def looping(script, body):
    return script(f"""
        total, fine, count = tf.Variable(0.0), tf.Variable(0), 0
        tf.random.set_seed(0)
        with resilient.Loop("mine", {{"total": total, "fine": fine}}) as loop:
            for step in loop.steps(12):
                count += 1
                fine.assign_add(1)
                total.assign_add({body})
    """)


ONE = "--workers=1", "--faults=term", "--count=1"


def test_a_good_script_passes_at_a_capped_step_and_its_directory_is_untouched(drill):
    Path("run").mkdir()
    code, output = drill("--steps=16", "--count=2", TOY, '{"steps": 100000}')
    assert (code, os.listdir("run")) == (0, [])
    assert "faults: 2; restarts: 2" in output and "all state equal" in output


def test_a_counter_outside_state(drill, script):
    code, output = drill(*ONE, "--keep=kept", looping(script, "count"))
    [resumed] = {int(p.name[5:]) for p in Path("kept").glob("*/interrupted/run/step-*")} - {1, 12}
    assert code == 1 and "resumes wrongly. These differ at the end:\n  total\n" in output
    assert f"after step {resumed}:\n  total" in output and "such as a Python counter" in output
    assert "randomness" not in output


def test_what_an_iterator_has_read_ahead_is_not_compared(drill, script):
    path = script("""
        dataset = tf.data.Dataset.range(100)
        if Path("drilled").exists():  # Only the interrupted run reads this far ahead.
            dataset = dataset.prefetch(5)
        Path("drilled").touch()
        data, total = iter(dataset.take(50)), tf.Variable(0, dtype=tf.int64)
        with resilient.Loop("mine", {"data": data, "total": total}) as loop:
            for _ in loop.steps(12):
                total.assign_add(next(data))
    """)
    code, output = drill(*ONE, path)
    assert code == 0 and "restarts: 1" in output
    assert "only by their effect:\n  data\n" in output and "all other state equal" in output


def test_a_tolerance(drill, script):
    path = looping(script, "1 + count * 1e-5")
    assert [drill(*ONE, f"--tolerance={t}", path)[0] for t in (1e-3, 1e-7)] == [0, 1]


def test_seeded_but_unsaved_randomness(drill, script):
    code, output = drill(*ONE, looping(script, "tf.random.normal([])"))
    assert code == 1 and "resumes wrongly" in output
    assert "tf.random.normal(...) at" in output and "script.py:12" in output


def test_a_script_that_is_not_deterministic(drill, script):
    code, output = drill(*ONE, looping(script, "np.random.rand()"))
    assert code == 1 and "isn't deterministic even when undisturbed" in output
    assert "after step 0:\n  total" in output


def test_every_loop_is_interrupted(drill, script):
    path = script("""
        total, count = tf.Variable(0), 0
        for name in ("good", "bad"):
            with resilient.Loop(name, {"total": total}) as loop:
                for step in loop.steps(12):
                    count += name == "bad"
                    total.assign_add(count)
    """)
    code, output = drill(*ONE, path)
    assert code == 1 and "faults: 2; restarts: 2; steps lost: 0" in output


@pytest.mark.parametrize(
    "directory, state, update, message",
    [
        ("'run'", "other", "1", "weight (not in state)"),
        ("f'run-{os.getpid()}'", "weight", "1", "another run directory at each start"),
        ("'run'", "weight", "np.nan", "NaN even when undisturbed"),
    ],
)
def test_equal_state_is_not_enough(drill, script, directory, state, update, message):
    path = script(f"""
        weight, other = tf.Variable(0.0, name="weight"), tf.Variable(7)
        with resilient.Loop({directory}, {{"it": {state}}}) as loop:
            for step in loop.steps(12):
                weight.assign_add({update})
    """)
    code, output = drill(*ONE, path)
    assert code == 1 and message in output


def test_other_runs_can_be_read_and_the_users_files_are_safe(drill, script):
    Path("mine").mkdir()
    fixture = str(SCRIPTS.parent / "fixtures/format-1")
    path = script(f"""
        total = tf.Variable(resilient.load({fixture!r})["trail"])
        with resilient.Loop("mine", {{"total": total}}) as loop:
            for step in loop.steps(12):
                Path("mine/best").write_text(str(step))
    """)
    assert drill(*ONE, path)[0] == 0
    Path("mine/best").write_text("precious")
    with pytest.raises(ResilientError, match="mine/best, which the script might overwrite"):
        drill(*ONE, path)
    assert Path("mine/best").read_text() == "precious"


@pytest.mark.parametrize(
    "body, message", [("1 / 0", "ZeroDivisionError"), ("pass", "took no step")]
)
def test_scripts_that_cannot_be_drilled(drill, script, body, message):
    with pytest.raises(ResilientError, match=message):
        drill(*ONE, script(body))


@pytest.mark.long
def test_the_command_on_a_keras_script():
    command = [sys.executable, "-m", "resilient", "drill", "--count=2", SCRIPTS / "fit.py", "{}"]
    output = subprocess.check_output(command, text=True, timeout=600)
    assert "restarts: 2" in output and "PASSED" in output
