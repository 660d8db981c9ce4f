"""What can't be exact is found, and said once: in the log, the journal, `status` and `report`."""

import itertools
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_codes, assert_refused, command, events

import resilient
from resilient import ResilientError, testing
from resilient.keras import PreemptionCheckpoint

X = np.ones((8, 2), "float32")


def train(step, steps=4, state=None, **options):
    with resilient.Loop("run", {"total": tf.Variable(0.0), **(state or {})}, **options) as loop:
        for _ in loop.steps(steps):
            step()


def reasons():
    return [event["reason"] for event in events("inexact")]


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


GENERATOR = tf.random.Generator.from_seed(0)
SEEDS = keras.random.SeedGenerator(0)
DRAWS = {
    "normal": (lambda: tf.random.normal([2]), here()),
    "dropout": (lambda: tf.nn.dropout(X, 0.5), here()),
    "shuffle": (lambda: tf.random.shuffle(X), here()),
    "generator": (lambda: GENERATOR.normal([2]), here()),
    "keras": (lambda: keras.random.normal([2], seed=SEEDS), here()),
}


@pytest.mark.parametrize("wrap", [lambda draw: draw, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_random_op_is_named_by_its_line_once(capsys, name, wrap):
    draw, line = DRAWS[name]
    train(wrap(draw))
    log = capsys.readouterr().err
    assert log.count("NOT EXACT") == 1 and f"at {line} " in log
    assert "don't resume" in log and "all workers draw the same numbers" in log
    assert reasons() == ["randomness"]


def test_a_random_op_in_a_branch_of_a_function_that_was_traced_before():
    switch = tf.Variable(True)
    step = tf.function(lambda: tf.cond(switch, lambda: tf.random.uniform([]), lambda: 0.0))
    step()
    train(step)
    assert f"at {here(-3)} " in events("inexact")[0]["message"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(tf.data.Dataset.range(9)),
        lambda: resilient.data.indexed(X, 2),
        lambda: iter([1, 2, 3, 4]),
        lambda: itertools.cycle([1, 2]),
        lambda: (n for n in range(9)),
    ],
)
def test_input_that_is_not_in_state(make):
    batches = make()
    with resilient.Loop("run", {"total": tf.Variable(0.0)}) as loop:
        for _ in loop.steps(4):
            next(batches)
    assert reasons() == ["unsaved_input"]


@pytest.mark.parametrize("source", [np.random.default_rng(0), np.random], ids=["own", "global"])
def test_numpys_numbers(source):
    with resilient.Loop("run", {"total": tf.Variable(0.0)}) as loop:
        for _ in loop.steps(4):
            source.normal()
    assert reasons() == ["randomness"]


@pytest.mark.parametrize("reshuffles", [True, False])
def test_an_epoch_as_a_step(reshuffles):
    rows = tf.data.Dataset.range(4).shuffle(4, 1, reshuffles)
    with resilient.Loop("run", {"total": tf.Variable(0.0)}) as loop:
        for _ in loop.steps(2):
            list(rows)
    assert ["the order of rows" in e["message"] for e in events("inexact")] == [True] * reshuffles


@pytest.mark.long
@pytest.mark.parametrize("threads", [None, 2])
def test_draws_in_a_parallel_map(script, threads):
    path = script(f"""
        import keras
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        rows = tf.data.Dataset.from_tensor_slices(tf.ones([4, 1]))
        rows = rows.map(lambda x: (x + tf.random.normal([]), x), {threads})
        model.fit(rows.batch(2), callbacks=[resilient.keras.PreemptionCheckpoint("run")])
    """)
    assert_codes(testing.run(path, workers=1), [0])
    assert [f"{path}:11," in e["message"] for e in events("inexact")] == [True] * bool(threads)


def test_a_sound_loop_gets_no_warning(capsys):
    rng, data = np.random.default_rng(0), resilient.data.indexed(X, 2)
    plain = iter(tf.data.Dataset.range(99).shuffle(9, seed=1))
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])  # built late
    state = {"model": model, "rng": rng, "data": data, "plain": plain, "tf": GENERATOR}
    with resilient.Loop("run", state, on_inexact="stop") as loop:
        for step in loop.steps(4):
            model(next(data), training=True)
            rng.normal(), GENERATOR.normal([]), next(plain)
            tf.random.stateless_normal([], [step, 0]), np.random.default_rng(step).normal()
            sum(tf.data.Dataset.range(3))  # an evaluation
    assert "EXACT" not in capsys.readouterr().err
    status = json.loads(command("status", "--json", "run"))
    assert (status["exact"], status["reasons"]) == (True, [])
    assert "exact: yes" in command("status", "run")


def test_watching_leaves_ops_with_lists_of_outputs_alone():
    record = tf.train.Example().SerializeToString()
    parse = tf.function(lambda: tf.io.parse_example([record], {"a": tf.io.VarLenFeature("int64")}))
    train(parse, on_inexact="stop")
    assert parse()["a"].dense_shape[0] == 1


def test_status_and_report_give_each_reason_once():
    draw, line = DRAWS["normal"]
    train(draw, 2)
    train(draw, 4)
    status = json.loads(command("status", "--json", "run"))
    [reason] = status["reasons"]
    assert (status["exact"], reason["reason"], reason["attempt"]) == (False, "randomness", 1)
    text = command("status", "run")
    assert "exact: no" in text and text.count(line) == 1
    command("report", "run")
    page = Path("run/report.html").read_text()
    assert "The run is not exact" in page and page.count(line) == 1


def test_stop_makes_it_an_error_and_a_mended_script_is_exact():
    with pytest.raises(ResilientError, match=r'(?s)draws random numbers.*on_inexact="warn"'):
        train(DRAWS["normal"][0], on_inexact="stop")
    train(lambda: None, on_inexact="stop")
    assert json.loads(command("status", "--json", "run"))["exact"]


def test_a_fit_names_the_line_in_a_layer():
    noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(2,))
    model = keras.Sequential([keras.Input((2,)), noise, keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    with pytest.raises(ResilientError, match=f"at {here(-3)} "):
        model.fit(X, X, 2, verbose=0, callbacks=[PreemptionCheckpoint("run", on_inexact="stop")])


@pytest.mark.parametrize("option", [{"on_inexact": "raise"}, {"may_change": "optimizer"}])
def test_bad_options(option):
    with pytest.raises(ResilientError, match=next(iter(option))):
        train(lambda: None, **option)


ONLY_WORKER_1 = """
    with resilient.init().scope():
        total = tf.Variable(0.0)
    with resilient.Loop("run", {"total": total}, on_inexact=sys.argv[1]) as loop:
        for step in loop.steps(int(sys.argv[2])):
            if rank == 1:
                tf.random.normal([])
"""


def test_any_workers_reason_and_a_new_worker_count_reach_the_journal(script):
    path = script(ONLY_WORKER_1)
    assert_codes(testing.run(path, ["warn", 4]), [0, 0])
    assert_refused(testing.run(path, ["stop", 8], workers=1), "from 2 workers to 1")
    assert_codes(testing.run(path, ["warn", 8], workers=1), [0])
    status = json.loads(command("status", "--json", "run"))
    assert [each["reason"] for each in status["reasons"]] == ["randomness", "worker_count"]


def test_one_workers_reason_stops_all(script):
    assert_refused(testing.run(script(ONLY_WORKER_1), ["stop", 4]), "draws random numbers")


@pytest.mark.long
def test_workers_that_read_different_batches(script):
    path = script("""
        import keras
        with resilient.init().scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        rows = np.random.default_rng(rank).permutation(16).reshape(-1, 1) / 16
        data = tf.data.Dataset.from_tensor_slices((rows, rows)).batch(4)
        model.fit(data, epochs=2, callbacks=[resilient.keras.PreemptionCheckpoint("run")])
    """)
    run = testing.run(path)
    assert [out.count("read different batches") for out in run.attempts[0].output] == [1, 1]
    assert reasons() == ["other_input"]
