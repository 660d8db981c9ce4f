"""Which checkpoints are kept: milestones, the best, and the last whose weights are finite."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_codes, checkpoints, command, count_to, events

import resilient
from resilient import Loop, ResilientError
from resilient.keras import PreemptionCheckpoint, _fit
from resilient.store import finite
from resilient.store.arrays import Array
from resilient.testing import Fault


def status():
    return json.loads(command("status", "--json", "run"))


def kept(field="kept"):
    return {row["step"]: row[field] for row in status()["checkpoints"]}


def train(steps, body=lambda loop, step, weight: None, **options):
    weight = tf.Variable(0.0)
    with Loop("run", {"weight": weight}, **options) as loop:
        for step in loop.steps(steps):
            weight.assign_add(1)
            body(loop, step + 1, weight)


def test_keep_none_keeps_all():
    count_to(6, keep=None)
    assert kept() == {step: ["all"] for step in range(1, 7)}


def test_milestones_are_saved_and_outlast_the_option():
    train(10, keep=1, keep_every_steps=4)
    assert kept() == {10: ["recent"], 8: ["milestone"], 4: ["milestone"]}
    train(13, keep=1)
    assert kept() == {13: ["recent"], 8: ["milestone"], 4: ["milestone"]}
    assert resilient.load("run", 4)["weight"] == 4


@pytest.mark.parametrize("mode, best", [("min", 4), ("max", 2)])
def test_the_best_is_kept_across_restarts(mode, best):
    losses = {2: 5, 3: np.nan, 4: 1, 6: tf.constant(1.0), 7: -np.inf, 8: np.float32(3)}

    def body(loop, step, _):
        if step in losses:
            loop.save(metrics={"loss": losses[step]})

    for steps in (5, 9):
        train(steps, body, keep=1, keep_best=("loss", mode))
    assert kept() == {9: ["recent"], best: ["best"]}
    assert kept("metrics") == {9: {}, best: {"loss": losses[best]}}
    assert resilient.load("run", "best")["weight"] == best
    assert f"loss {losses[best]}" in command("status", "run")


def test_metrics_between_calls_of_steps_go_to_the_checkpoint_of_that_step():
    def start(stop=None):
        weight = tf.Variable(0.0)
        with Loop("run", {"weight": weight}, keep=1, keep_best=("loss", "min")) as loop:
            for limit in (2, 4, 6, 8):
                for step in loop.steps(limit):
                    weight.assign_add(1)
                    if step == stop:
                        os.kill(os.getpid(), signal.SIGTERM)
                loop.save(metrics={"loss": abs(weight - 4.75)})
                loop.save(metrics={"limit": limit})

    with pytest.raises(resilient.Preempted):
        start(stop=4)
    start()  # The calls that it skips must not label step 5, which would then be the best.
    assert kept("metrics") == {8: {"loss": 3.25, "limit": 8}, 4: {"loss": 0.75, "limit": 4}}


@pytest.mark.parametrize("metrics", [[1], {1: 1}, {"loss": "low"}, {"loss": [1, 2]}, {"a": None}])
def test_bad_metrics(metrics):
    with pytest.raises(ResilientError, match=r"metrics? .*must be"):
        train(1, lambda loop, *_: loop.save(metrics=metrics))


def test_keep_best_with_no_metrics_says_so(caplog):
    train(1, keep_best=("loss", "min"))
    assert "keep_best has had no metrics" in caplog.text


def test_a_metric_that_keep_best_does_not_find_is_named_once(caplog):
    train(3, lambda loop, *_: loop.save(metrics={"los": 1}), keep_best=("loss", "min"))
    assert caplog.text.count("keep_best goes by 'loss', but the metrics are ['los']") == 1
    with pytest.raises(ResilientError, match=r"no best checkpoint.*\[1, 2, 3\]"):
        resilient.load("run", "best")


@pytest.mark.long
def test_milestones_are_kept_through_notices_and_a_kill(toy):
    faults = [Fault(1, 3), Fault(0, 6, signal=signal.SIGKILL), Fault(0, 8)]
    run = toy(faults=faults, keep=1, keep_every_steps=4)
    assert run.exit_code == 0, run.output
    assert kept() == {12: ["recent", "milestone"], 8: ["milestone"], 4: ["milestone"]}


def test_metrics_that_one_worker_gives_never_label_another_step(script):
    path = script("""
        resilient.init()
        with resilient.Loop("run", {"v": tf.Variable(0)}, keep=None) as loop:
            for step in loop.steps(6):
                if step == 2 and rank == 0:
                    while not Path("ahead").exists():
                        time.sleep(0.01)
                    loop.save(metrics={"loss": 1})
                if step == 3:
                    Path("ahead").touch()
    """)
    run = resilient.testing.run(path)
    assert_codes(run, [0, 0])
    assert not any(kept("metrics").values())
    assert "The metrics of step 3 are not saved" in run.output


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_is_found(dtype, bad):
    values = np.ones(600_000, dtype)
    good = Array.of(values * ml_dtypes.finfo(dtype).max)
    values[-1] = bad
    arrays = {"good": good, "bad": Array.of(values), "int": Array.of(np.arange(3))}
    assert finite.not_finite(arrays, arrays) == ["bad"]


def test_nan_never_evicts_the_last_finite_checkpoint(caplog):
    def body(loop, step, weight):
        if step == 3:
            weight.assign(np.nan)
        loop.save(metrics={"loss": -step})

    train(8, body, keep=2, keep_best=("loss", "min"))
    assert kept() == {8: ["recent"], 7: ["recent"], 2: ["last finite", "best"]}
    assert kept("finite") == {8: False, 7: False, 2: True}
    assert caplog.text.count("NOT FINITE") == 1
    assert "resilient rollback --to 2 " in caplog.text
    verify = [sys.executable, "-m", "resilient", "status", "--verify", "run"]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert result.returncode == 1
    assert (result.stdout.count("verified"), result.stdout.count("NOT FINITE")) == (1, 3)
    assert f"{Path.cwd()}/run: not finite" in result.stdout


def test_a_nan_in_any_workers_share_of_the_check_is_found(script):
    path = script("""
        with resilient.init().scope():
            state = {"a": tf.Variable(0.0), "b": tf.Variable(np.nan)}
        with resilient.Loop("run", state) as loop:
            list(loop.steps(1))
    """)
    assert "NaN or infinity:\n  b\n" in resilient.testing.run(path).output
    assert kept("finite") == {1: False}


def test_nan_outside_the_weights_is_no_alarm():
    with Loop("run", {"best": tf.Variable(np.inf, trainable=False)}) as loop:
        list(loop.steps(1))
    assert kept("finite") == {1: True}


X = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")


def fit(epochs, *callbacks, data=None, **options):
    _fit._finished.clear()  # as in a new process
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    inputs = {"x": data()} if data else {"x": X, "y": X[:, :1], "batch_size": 2}
    callbacks = [PreemptionCheckpoint("run", **options), *callbacks]
    model.fit(
        **inputs, epochs=epochs, validation_data=(X, X[:, :1]), callbacks=callbacks, verbose=0
    )
    return model


def scoring(scores, weights, stop=None):
    """A callback that adds a log of its own, and notes the weights that the log is of."""

    class Scoring(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs.update(score=scores[epoch], matrix=np.eye(2))
            weights.append(self.model.get_weights()[0])
            if epoch == stop:
                os.kill(os.getpid(), signal.SIGTERM)

    return Scoring()


@pytest.mark.parametrize("data", [None, lambda: resilient.data.indexed((X, X[:, :1]), 2)])
def test_the_callback_keeps_the_best_epoch(data):
    scores, weights, options = [3, 1, 2, 4], [], {"keep": 1, "keep_best": ("score", "min")}
    with pytest.raises(resilient.Preempted):
        fit(4, scoring(scores, weights, stop=1), data=data, **options)
    assert events("exit")[-1]["step"] == 8
    fit(4, scoring(scores, weights), data=data, **options)
    assert kept() == {16: ["recent"], 8: ["best"]}
    assert kept("metrics")[16].keys() == {"loss", "val_loss", "score"}
    fresh = keras.Sequential([keras.layers.Dense(1)])
    assert resilient.restore("run", {"model": fresh}, step="best") == 8
    assert (fresh.get_weights()[0] == weights[1]).all()
    os.rename("run", "resumed")
    fit(4, scoring(scores, again := []), data=data, **options)
    assert np.array_equal(weights, again)


def test_logs_never_label_weights_that_the_end_of_a_fit_has_changed():
    zero = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: zero.model.set_weights([np.zeros((2, 1)), np.zeros(1)])
    )
    fit(2, scoring([2, 1], weights := []), zero, keep=1, keep_best=("score", "min"))
    rows = [(row["step"], row["kept"], bool(row["metrics"])) for row in status()["checkpoints"]]
    assert rows == [(8, ["recent"], False), (8, ["best"], True)]
    assert (resilient.load("run", "best")["model/layers/0/kernel"] == weights[1]).all()


def test_a_milestone_at_the_end_of_an_epoch_has_its_logs():
    fit(3, keep=2, keep_every_steps=4)
    assert [name[:13] for name in checkpoints()] == [f"step-{n:08d}" for n in (4, 8, 12)]
    assert all("val_loss" in metrics for metrics in kept("metrics").values())


@pytest.mark.parametrize("spoiled, last_finite", [("weights", 5), ("loss", 6)])
def test_a_fit_that_nan_stopped_says_how_to_go_back(caplog, spoiled, last_finite):
    class Spoil(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if int(self.model.optimizer.iterations) == 6 and spoiled == "weights":
                self.model.set_weights([w * np.nan for w in self.model.get_weights()])
            elif int(self.model.optimizer.iterations) == 6:
                self.model.metrics[0].update_state(np.inf)

    options = {"keep": 1, "save_every_steps": 1}
    for _ in range(2):
        caplog.clear()
        fit(3, Spoil(), keras.callbacks.TerminateOnNaN(), **options)
        assert f"resilient rollback --to {last_finite} " in caplog.text
        assert "finished" not in caplog.text
        assert status()["state"] == "not finite"
    command("rollback", "--to", str(last_finite), "run")
    assert int(fit(3, **options).optimizer.iterations) == 12
    assert status()["state"] == "finished"
