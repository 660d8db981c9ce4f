"""`resilient drill`. Most cases run in this process, on the harness's warm workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from absl import flags
from helpers import SCRIPTS, TOY, events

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
MORE = '{"steps": 40}'


def test_a_good_script_passes_at_a_capped_step_and_its_directory_is_untouched(drill):
    Path("run").mkdir()
    code, output = drill("--steps=16", "--count=2", TOY, '{"steps": 100000}')
    assert (code, os.listdir("run")) == (0, [])
    assert "faults: 2; restarts: 2" in output and "all state equal" in output


def test_a_module(drill, script):
    Path("package").mkdir()
    Path("package/sibling.py").write_text("amount = 2.0")
    body = looping(script, "amount").read_text()
    Path("package/__main__.py").write_text(f"from .sibling import amount\n{body}")
    code, output = drill(*ONE, "-m", "package", "--workers=its own")
    assert code == 0 and "faults: 1; restarts: 1" in output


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
    assert "logged: THIS RUN IS NOT EXACT: it draws random" in output and "script.py:12" in output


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
    "body, message",
    [
        ("1 / 0", "ZeroDivisionError"),
        ("pass", "took no step"),
        (
            """
            for name, steps in [("long", 9), ("brief", 2)]:
                with resilient.Loop(name, {"it": tf.Variable(0)}) as loop:
                    list(loop.steps(steps))
            """,
            "too few steps to be interrupted in .*brief",
        ),
    ],
)
def test_scripts_that_cannot_be_drilled(drill, script, body, message):
    with pytest.raises(ResilientError, match=message):
        drill(*ONE, script(body))


def test_a_short_loop_gets_every_fault_that_was_asked_for(drill, script):
    path = script("""
        total = tf.Variable(0)
        with resilient.Loop("mine", {"total": total}) as loop:
            for step in loop.steps(5):
                total.assign_add(1)
    """)
    code, output = drill("--workers=1", "--faults=term", "--count=3", path)
    assert code == 0 and "faults: 3; restarts: 3" in output


def test_a_fault_that_has_no_effect_fails_the_drill(drill, script, monkeypatch):
    inject = Harness.inject
    monkeypatch.setattr(Harness, "inject", lambda run, f: f.signal == 9 or inject(run, f))
    code, output = drill("--workers=1", "--count=1", looping(script, "1.0"))
    assert code == 1 and "tested nothing:\n  SIGKILL in " in output


@pytest.mark.extra
def test_steps_per_execution_loses_no_fault(drill, script):
    path = script("""
        import keras
        with resilient.init().scope():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("adam", "mse", steps_per_execution=3)
        x = np.linspace(0, 1, 32)[:, None]
        model.fit(x, x, 4, 3, callbacks=[resilient.keras.PreemptionCheckpoint("mine")])
    """)
    code, output = drill(path)
    assert code == 0 and "faults: 4; restarts: 4" in output and "as on one worker" in output


@pytest.mark.parametrize(
    "loss, rows, code, message",
    [
        ("tf.reduce_mean(errors)", "8", 1, "2 workers don't train as one does"),
        pytest.param("tf.reduce_sum(errors) / 8", "8", 0, "as on one", marks=pytest.mark.long),
        pytest.param(
            "tf.reduce_sum(errors) / 8",
            "4 * strategy.num_replicas_in_sync",
            0,
            "because one worker gets other rows",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "tf.reduce_sum(errors * rng.uniform(tf.shape(errors))) / 8",
            "8",
            0,
            "its own random numbers",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_first_updates_are_compared_with_one_workers(drill, script, loss, rows, code, message):
    path = script(f"""
        import keras
        strategy = resilient.init()
        with strategy.scope():
            layer = keras.layers.Dense(1, kernel_initializer="ones")
            optimizer = keras.optimizers.Adam()
            layer.build((None, 1))
            rng = tf.random.Generator.from_seed(0)
        rows = {rows}
        data = resilient.data.indexed(np.arange(32, dtype="float32")[:, None], rows)

        def step(x):
            with tf.GradientTape() as tape:
                errors = layer(x) ** 2
                loss = {loss}
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

        train = tf.function(lambda x: strategy.run(step, [x]))
        state = dict(layer=layer, optimizer=optimizer, data=data, rng=rng)
        with resilient.Loop("mine", state) as loop:
            for _ in loop.steps(8):
                train(next(data))
    """)
    found, output = drill("--faults=term", "--count=1", path)
    assert found == code and message in output, output


@pytest.mark.long
def test_a_fit_that_is_equally_wrong_in_both_runs(drill, script):
    path = script("""
        import keras
        strategy = resilient.init()
        n = strategy.num_replicas_in_sync

        class Halved(keras.Sequential):
            def train_step(self, batch):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2) / n
                self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
                return {"loss": loss}

        with strategy.scope():
            keras.utils.set_random_seed(0)
            model = Halved([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("adam")
        x = np.linspace(0, 1, 32)[:, None]
        model.fit(x, x, 4, callbacks=[resilient.keras.PreemptionCheckpoint("mine")])
    """)
    code, output = drill("--faults=term", "--count=1", path)
    assert code == 1 and "2 workers don't train as one does" in output, output


@pytest.mark.long
def test_the_command_on_a_keras_script():
    command = [sys.executable, "-m", "resilient", "drill", "--count=2", SCRIPTS / "fit.py", "{}"]
    output = subprocess.check_output(command, text=True, timeout=600)
    assert "restarts: 2" in output and "PASSED" in output


def regression(script, loss="errors", after="pass"):
    return script(f"""
        strategy = resilient.init()
        with strategy.scope():
            weight = tf.Variable(1.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
            rng = tf.random.Generator.from_seed(0)
            on_read, add = tf.VariableSynchronization.ON_READ, tf.VariableAggregation.SUM
            seen = tf.Variable(0.0, False, synchronization=on_read, aggregation=add)
        data = resilient.data.indexed(np.linspace(0, 1, 60, dtype="float32"), 6)
        extra, count = tf.Variable(0.0, trainable=False), 0

        def step(x):
            seen.assign_add(tf.reduce_sum(x))
            errors = x * weight
            return tf.reduce_sum({loss}) / 6

        @tf.function
        def train(x):
            weight.assign_sub(0.1 * strategy.reduce("SUM", strategy.run(step, [x]), None))

        state = dict(weight=weight, data=data, rng=rng, seen=seen, extra=extra)
        with resilient.Loop("mine", state) as loop:
            for _ in loop.steps(24):
                train(next(data))
                count += 1
                {after}
    """)


def groups():
    """The hosts and workers of each attempt of the interrupted run."""
    [directory] = Path("kept").glob("*/interrupted/run")
    return [(event["hosts"], event["workers"]) for event in events("start", directory)]


@pytest.mark.long
def test_hosts_go_and_come_back_and_the_workers_are_dealt_anew(drill):
    code, output = drill("--hosts=2", "--total_workers=3", "--count=2", "--keep=kept", TOY, MORE)
    assert code == 0 and "hosts taken away: 2; back: 2" in output and "bit for bit" in output
    assert groups() == [(2, 3), (1, 3), (2, 3), (1, 3), (2, 3)]


@pytest.mark.long
def test_hosts_take_their_workers_with_them(drill, script):
    arguments = "--hosts=3", "--workers=1", "--faults=host_term", "--count=1", "--keep=kept"
    code, output = drill(*arguments, regression(script))
    assert code == 0 and "all state equal the undisturbed run's within 0.0001" in output, output
    assert groups() == [(3, 3), (2, 2), (3, 3)]


def test_what_a_pool_would_refuse_is_refused(drill, script):
    path = script("""
        resilient.init()
        with resilient.Loop("mine", {"own": tf.Variable(rank)}) as loop:
            list(loop.steps(8))
    """)
    with pytest.raises(ResilientError, match=r"(?s)undisturbed run.*own.*--total_workers"):
        drill("--hosts=2", "--workers=1", path)


@pytest.mark.extra
@pytest.mark.parametrize(
    "loss, after, messages",
    [
        ("errors * rng.uniform(tf.shape(x))", "pass", ["as Dropout does", "--total_workers 2 in"]),
        ("errors", "extra.assign(count)", ["resumes wrongly", "a Python counter"]),
        ("errors * strategy.num_replicas_in_sync", "pass", ["2 workers don't train as one does"]),
        ("errors", "extra.assign_add(strategy.num_replicas_in_sync)", ["extra differs after"]),
    ],
)
def test_the_cause_of_a_difference_after_a_resize(drill, script, loss, after, messages):
    arguments = "--hosts=2", "--workers=1", "--faults=host_term", "--count=1"
    code, output = drill(*arguments, regression(script, loss, after))
    assert code == 1 and all(message in output for message in messages), output


@pytest.mark.extra
def test_rounding_that_training_magnifies_passes_unless_a_tolerance_is_given(drill, script):
    # A difference in the last bits, which a chaotic map doubles at each step.
    nudge = "2e-7 * strategy.num_replicas_in_sync"
    path = regression(script, after=f"extra.assign(0.95 - 1.9 * abs(extra) + {nudge})")
    arguments = "--hosts=2", "--workers=1", "--faults=host_term", "--count=1", "--seed=2"
    code, output = drill(*arguments, path)
    assert code == 0 and "Training magnifies rounding" in output, output
    code, output = drill(*arguments, "--tolerance=1e-4", path)
    assert code == 1 and "cause: training magnifies rounding" in output, output


@pytest.mark.extra
def test_all_kinds_of_fault_in_short_loops_with_hosts(drill, script):
    path = script("""
        strategy = resilient.init()
        total = tf.Variable(0)
        for name in ("first", "second"):
            with resilient.Loop(name, {"total": total}) as loop:
                for step in loop.steps(6):
                    # Keeps the workers in step, or one could finish before the other's fault.
                    strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)
                    total.assign_add(1)
    """)
    code, output = drill("--hosts=2", "--workers=1", "--faults=host,term", "--count=1", path)
    assert code == 0 and "faults: 6;" in output and "hosts taken away: 4" in output, output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--faults=host", "say how many there are"),
        ("--faults=fire", "--faults takes"),
        ("--total_workers=4", "need --hosts"),
        ("--hosts=1", "hosts=1"),
        ("--hosts=3 --total_workers=2", "Lower --hosts"),
        ("--hosts=3 --total_workers=4 --workers=2", "not both"),
        ("--hosts=3 --min_hosts=3", "so that a host can go"),
    ],
)
def test_hosts_that_cannot_be_played(drill, arguments, message):
    with pytest.raises(flags.Error, match=message):
        drill(*arguments.split(), TOY)
