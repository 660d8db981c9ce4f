"""A start whose script differs from the last one's. Each start here makes its objects anew."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_refused, events

import resilient
from resilient import ResilientError, testing
from resilient.keras import PreemptionCheckpoint

X = np.random.default_rng(0).normal(size=(16, 2)).astype("float32")
WORDS = np.array(["ant", "bee", "bee", "cat", "cat", "cat"])
layers, optimizers = keras.layers, keras.optimizers


def fit(epochs, optimizer="sgd", *, callbacks=(), metrics=None, directory="run", **options):
    resilient.keras._fit._finished.clear()
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    model.compile(optimizer, "mse", metrics=metrics)
    callbacks = [*callbacks, PreemptionCheckpoint(directory, **options)]
    model.fit(X, -X, 8, epochs, verbose=0, shuffle=False, callbacks=callbacks)
    return model


def rate(model):
    return pytest.approx(float(model.optimizer.learning_rate))


def test_a_changed_rate_takes_effect_and_a_lowered_one_is_restored(capsys):
    def halving():
        return [keras.callbacks.LearningRateScheduler(lambda n, r: r / 2 if n in (0, 3) else r)]

    fit(1, optimizers.SGD(0.5), callbacks=halving())
    assert rate(fit(2, optimizers.SGD(0.5), callbacks=halving())) == 0.25
    assert "learning rate" not in capsys.readouterr().err
    assert rate(fit(4, optimizers.SGD(0.01), callbacks=halving())) == 0.005
    assert "from 0.5 to 0.01" in capsys.readouterr().err
    assert rate(fit(5, optimizers.SGD(0.01), callbacks=halving())) == 0.005
    assert "learning rate" not in capsys.readouterr().err


def test_a_changed_rate_in_a_loop():
    for steps, chosen in [(2, 0.5), (4, 0.125)]:
        weight, optimizer = keras.Variable(0.0), optimizers.SGD(chosen)
        with resilient.Loop("run", {"weight": weight, "optimizer": optimizer}) as loop:
            for _ in loop.steps(steps):
                optimizer.apply([tf.constant(-1.0)], [weight])
    assert float(weight) == 1.25


def test_a_change_that_leaves_shapes_alone_is_named(capsys):
    fit(1, optimizers.Adam())
    assert int(fit(2, optimizers.AdamW(beta_1=0.8)).optimizer.iterations) == 4
    log = capsys.readouterr().err
    assert "class was Adam, and is now AdamW" in log and "beta_1 was 0.9, and is now 0.8" in log


def test_callbacks_and_metrics_come_and_go():
    fit(1, callbacks=[keras.callbacks.ReduceLROnPlateau("loss")], metrics=["mae"])
    fit(2, callbacks=[keras.callbacks.EarlyStopping("loss")], metrics=["mse", "mae"])
    resumed, calm = fit(3), fit(3, directory="calm")
    np.testing.assert_array_equal(resumed.get_weights()[0], calm.get_weights()[0])
    assert [event["step"] for event in events("restore")] == [2, 4]


@pytest.mark.parametrize("old, new", [("sgd", "adam"), ("adam", "sgd")])
def test_a_new_optimizer_must_be_allowed(capsys, old, new):
    before = fit(1, old).get_weights()[0]
    with pytest.raises(ResilientError, match="may_change"):
        fit(2, new)
    model = fit(2, keras.optimizers.get(new).__class__(0.0), may_change=["optimizer"])
    np.testing.assert_array_equal(model.get_weights()[0], before)
    assert int(model.optimizer.iterations) == 2
    assert "starts afresh" in capsys.readouterr().err
    assert int(fit(3, new, may_change=["optimizer"]).optimizer.iterations) == 4


def start(layer, steps):
    with resilient.Loop("run", {"layer": layer}) as loop:
        for _ in loop.steps(steps):
            pass


def adapted(layer, rows):
    layer.adapt(rows)
    return layer


@pytest.mark.parametrize(
    "make, rows",
    [
        (lambda rows: adapted(layers.Normalization(), rows), X),
        (lambda rows: layers.Normalization(mean=rows.mean(0), variance=rows.var(0)), X),
        (lambda rows: adapted(layers.Discretization(num_bins=4), rows), X),
        (lambda rows: adapted(layers.StringLookup(), rows), WORDS),
        (lambda rows: adapted(layers.IntegerLookup(), rows), np.array([7, 8, 8, 9, 9, 9])),
        (lambda rows: adapted(layers.TextVectorization(), rows), WORDS),
        (lambda rows: adapted(layers.TextVectorization(output_mode="tf_idf"), rows), WORDS),
    ],
    ids=["adapted", "given", "bins", "strings", "integers", "text", "tf_idf"],
)
def test_what_a_layer_was_adapted_to_is_restored(capsys, make, rows):
    first, second = make(rows), make(rows[[0, 0, 0, 1, 1, 3]])
    wanted = first(rows)
    assert not np.array_equal(second(rows), wanted)
    start(first, 1)
    start(second, 2)
    np.testing.assert_array_equal(second(rows), wanted)
    assert "adapted differently" in capsys.readouterr().err


def test_a_layers_other_array_is_named(capsys):
    start(layers.Rescaling(X.std(0)), 1)
    start(layers.Rescaling(X.std(0)), 2)
    assert "has changed" not in capsys.readouterr().err
    start(layers.Rescaling(X[:4].std(0)), 3)
    assert "layer: scale was an array" in capsys.readouterr().err


def test_a_table_that_cannot_be_restored_is_refused_by_name():
    def module(values):
        made = tf.Module()
        made.ids = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], values), -1
        )
        return made

    start(module([0, 1]), 1)
    start(module([0, 1]), 2)
    with pytest.raises(ResilientError, match=r"layer/ids.*other contents"):
        start(module([1, 0]), 3)


def test_a_layers_own_array_that_differs_is_a_reason():
    class Projection(layers.Layer):
        def __init__(self, seed):
            super().__init__()
            self.matrix = np.random.default_rng(seed).normal(size=2)

    start(Projection(0), 1)
    start(Projection(0), 2)
    assert events("inexact") == []
    start(Projection(1), 3)
    assert "layer/matrix" in events("inexact")[0]["message"]


def test_workers_that_were_adapted_differently_are_refused(script):
    path = script("""
        import keras
        with resilient.init().scope():
            words = keras.layers.StringLookup(vocabulary=["a", "b"][:: 1 - 2 * rank], name="words")
        with resilient.Loop("run", {"lookup": words}):
            Path("trained").touch()
    """)
    assert_refused(testing.run(path), "differ between the workers", "lookup")
    assert not Path("trained").exists()
