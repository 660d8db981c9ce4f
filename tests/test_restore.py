"""`resilient.restore`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_codes, count_to

import resilient
from resilient import Loop, ResilientError, restore, testing


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.head = keras.layers.Dense(3), keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.body(x))


class Lazy(tf.Module):
    def __call__(self):
        if not hasattr(self, "weight"):
            self.weight = tf.Variable(0.0)
        return self.weight


X = np.ones((2, 4), "float32")


def test_any_part_of_the_state_is_restored_into_new_objects():
    model, optimizer, lazy = Net(), keras.optimizers.Adam(), Lazy()
    model(X)
    rng = np.random.default_rng(0)
    with Loop("run", {"model": model, "optimizer": optimizer, "rng": rng, "lazy": lazy}) as loop:
        for _ in loop.steps(3):
            optimizer.apply([tf.ones_like(w) * rng.normal() for w in model.weights], model.weights)
            lazy().assign_add(1)

    assert restore("run", {"model": (fresh := Net())}) == 3
    assert np.array_equal(fresh(X), model(X))

    state = {"model": Net(), "optimizer": keras.optimizers.Adam(), "rng": np.random.default_rng()}
    restore("run", state)
    assert all(map(np.array_equal, state["optimizer"].variables, optimizer.variables))
    assert len(state["optimizer"].variables) == len(optimizer.variables)
    assert state["rng"].normal() == rng.normal()

    body = keras.layers.Dense(3)
    body.build((None, 4))
    restore("run", {"model/body": body})
    assert np.array_equal(body(X), model.body(X))

    restore("run", {"lazy": (lazy := Lazy())})
    assert lazy() == 3


def test_an_optimizer_of_variables_that_are_yet_to_be_made_says_what_to_do():
    lazy, optimizer = Lazy(), keras.optimizers.Adam()
    with Loop("run", {"lazy": lazy, "optimizer": optimizer}) as loop:
        for _ in loop.steps(1):
            optimizer.apply([tf.ones([])], [lazy()])
    state = {"lazy": Lazy(), "optimizer": keras.optimizers.Adam()}
    with pytest.raises(ResilientError, match="Module once before the loop"):
        restore("run", state)
    state["lazy"]()
    assert restore("run", state) == 1


def test_a_compiled_model_gets_the_weights_and_an_unknown_name_is_refused():
    def build():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])

    with Loop("run", {"model": (model := build())}) as loop:
        list(loop.steps(1))
    (fresh := build()).compile("adam", "mse", metrics=["mae"])
    restore("run", {"model": fresh})
    assert np.array_equal(fresh(X), model(X))
    with pytest.raises(ResilientError, match=r"nothing under the names \['ema'\]"):
        restore("run", {"model": fresh, "ema": Net()})


def test_follow_warns_of_an_entry_with_nothing_to_restore(caplog):
    with Loop("run", {"count": tf.Variable(7), "flip": keras.layers.ReLU()}) as loop:
        list(loop.steps(1))
    state = {"count": tf.Variable(0), "flip": keras.layers.ReLU()}
    assert list(resilient.follow("run", state, timeout=5)) == [1]
    assert int(state["count"]) == 7
    assert "nothing under the names ['flip']" in caplog.text


def test_a_run_of_two_workers_is_restored_with_no_cluster(script):
    path = script("""
        strategy = resilient.init()
        with strategy.scope():
            total = tf.Variable(
                0.0,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
        with resilient.Loop("run", {"total": total}) as loop:
            for _ in loop.steps(2):
                strategy.run(lambda: total.assign_add(rank + 1.0))
    """)
    assert_codes(testing.run(path), [0, 0])
    restore("run", {"total": (total := tf.Variable(0.0))})
    assert total == 6


@pytest.mark.parametrize(
    "name, size, step, words",
    [
        ("value", 5000, 1, r"no checkpoint of step 1\. It has steps \[2, 3, 4\]"),
        ("value", 5000, "latest", "must be a whole number or"),
        ("value", 5000, "best", "it has no keep_best"),
        ("values", 5000, None, r"Use those of the run's state: \['value'\]"),
        ("value", 7, None, r"int32\[7\] in state, int32\[5000\] in the checkpoint"),
    ],
)
def test_mistakes_change_nothing(name, size, step, words):
    count_to(4)
    value = tf.Variable([0] * size)
    with pytest.raises(ResilientError, match=words):
        restore("run", {name: value}, step=step)
    assert not value.numpy().any()
    assert resilient.load("run")["value"][0] == 4
