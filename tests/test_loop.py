"""`Loop` and its state, in this process. Each `with` block stands for an attempt."""

import collections
import dataclasses
import os
import random
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import folders

import resilient
from resilient import Loop, Preempted, ResilientError, testing
from resilient.notices import signals


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


def assert_resumes(make, stops=(0, 2), steps=6):
    """`make` gives a new state and its step function."""

    def attempt(directory, stop):
        keras.utils.set_random_seed(0)
        state, train_step = make()
        with Loop(directory, state) as loop:
            for step in loop.steps(steps):
                train_step()
                if step == stop:
                    preempt()

    attempt("undisturbed", None)
    for stop in stops:
        with pytest.raises(Preempted):
            attempt("run", stop)
    attempt("run", None)
    assert testing.differences("run", "undisturbed") == []
    return resilient.load("run")


def test_one_signal_stops_one_loop():
    value = tf.Variable(0)
    for attempt in range(30):
        with pytest.raises(Preempted), Loop("run", {"value": value}, keep=1) as loop:
            for _ in loop.steps(100):
                preempt()
        assert loop.step == attempt + 1 and not signals.inbox


def trainer(model, optimizer):
    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones((3, 2)), training=True) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return {"optimizer": optimizer, "model": model}, train_step


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.layers.Dense(4), keras.layers.Dropout(0.5)]
        self.head = keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))


def test_an_unbuilt_model_and_optimizer_with_seed_state():
    assert sorted(assert_resumes(lambda: trainer(Net(), keras.optimizers.SGD(momentum=0.9)))) == [
        "model/blocks/0/bias",
        "model/blocks/0/kernel",
        "model/blocks/1/seed_generator/state",
        "model/head/bias",
        "model/head/kernel",
        "optimizer/iterations",
        "optimizer/learning_rate",
        *(f"optimizer/momentums/{n}" for n in range(4)),
    ]


def test_an_unbuilt_sequential_with_a_wrapped_optimizer():
    def make():
        model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.5)])
        return trainer(model, keras.optimizers.LossScaleOptimizer(keras.optimizers.AdamW()))

    assert "optimizer/inner_optimizer/velocities/1" in assert_resumes(make)


class Tally:
    def __init__(self):
        self.value = {"list": [], 7: (None, b"\0", 2**100), "scalar": np.float16(1)}

    def get_state(self):
        return self.value

    def set_state(self, value):
        assert value[7] == (None, b"\0", 2**100) and type(value["scalar"]) is np.float16
        self.value = value


def test_every_kind_of_entry():
    def make():
        numpy, python, tally = np.random.default_rng(0), random.Random(0), Tally()
        tensorflow, mean = tf.random.Generator.from_seed(0), keras.metrics.Mean()
        module = tf.Module()
        module.half, module.text = tf.Variable(0, dtype=tf.bfloat16), tf.Variable([b"", b"\0"])
        module.growing, module.empty = tf.Variable([0], shape=[None]), tf.Variable([])
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        iterator = iter(tf.data.Dataset.range(100).shuffle(10, seed=0))
        state = {
            "random": [numpy, {"python": python}, (tensorflow,)],
            "tally": tally,
            "mean": mean,
            "checkpoint": tf.train.Checkpoint(module=module, iterator=iterator, table=table),
        }

        def train_step():
            draw = (
                numpy.normal() + python.random() + tensorflow.normal([]) + table.lookup(np.int64(0))
            )
            table.insert(np.int64(0), draw)
            tally.value["list"].append(np.array([draw]))
            mean.update_state(draw)
            module.half.assign_add(tf.cast(draw, tf.bfloat16))
            module.text.assign(module.text + "a")
            module.growing.assign(tf.concat([module.growing, [int(next(iterator))]], 0))

        return state, train_step

    saved = assert_resumes(make)
    assert saved["checkpoint/module/text"].tolist() == [b"aaaaaa", b"\0aaaaaa"]
    assert saved["checkpoint/module/growing"].shape == (7,)
    assert saved["mean/count"] == 6


@pytest.mark.parametrize("traced", [False, True])
def test_a_modules_variables_that_come_late_and_are_used_seldom(traced):
    def make():
        module, step = tf.Module(), tf.Variable(0)
        module.slots = {}

        def bump():
            if not module.slots:
                module.slots["a"] = [tf.Variable(1.0)]
                module._b = tf.Variable(2.0)
            module.slots["a"][0].assign_add(module._b.assign(module._b * 2))

        run = tf.function(bump) if traced else bump
        return {"module": module, "step": step}, lambda: step.assign_add(1) % 4 == 1 and run()

    assert assert_resumes(make)["module/slots/a/0"] == 1 + 4 + 8


def test_a_late_variable_that_could_not_be_restored_is_refused_after_one_step():
    slots = {}
    refusal = pytest.raises(ResilientError, match="slots/m was made after the loop began")
    with refusal, Loop("run", {"slots": slots}) as loop:
        for _ in loop.steps(100):
            slots.setdefault("m", tf.Variable(0))
    assert loop.step == 1


def test_an_optimizer_whose_model_is_not_in_state_is_refused():
    state, train_step = trainer(Net(), keras.optimizers.Adam())
    refusal = pytest.raises(ResilientError, match="Add its model to state")
    with refusal, Loop("run", {"optimizer": state["optimizer"]}) as loop:
        for _ in loop.steps(100):
            train_step()


@pytest.mark.parametrize(
    "state, message",
    [
        ({"count": 0}, "keep it in a tf.Variable"),
        ({"nested": [{"x": np.zeros(2)}]}, "nested/0/x"),
        ({"nothing": None}, "NoneType"),
        ({}, "state is empty"),
        ([], "must be a dict"),
    ],
)
def test_state_that_cannot_be_saved(state, message):
    with pytest.raises(ResilientError, match=message), Loop("run", state):
        pass
    assert os.listdir() == []


def test_an_objects_state_that_would_need_pickling():
    tally = Tally()
    tally.value = {"set": {1}}
    with pytest.raises(ResilientError, match=r"'tally'.*type set"), Loop("run", {"tally": tally}):
        pass


def test_a_misfit_lists_every_difference_and_sets_nothing():
    with Loop("run", {name: tf.Variable(1.0) for name in ("fits", "dtype", "gone")}) as loop:
        list(loop.steps(1))
    state = {"fits": tf.Variable(5.0), "dtype": tf.Variable(5), "new": tf.Variable([5.0])}
    with pytest.raises(ResilientError) as raised, Loop("run", state):
        pass
    assert str(raised.value).splitlines()[1:4] == [
        "  dtype: int32[] in state, float32[] in the checkpoint",
        "  gone: float32[] in the checkpoint, not in state",
        "  new: float32[1] in state, not in the checkpoint",
    ]
    assert state["fits"].numpy() == 5


@pytest.mark.parametrize("stop", range(8))
def test_code_between_calls_of_steps_takes_effect_once(stop):
    def attempt(stop):
        value = tf.Variable(0)
        with Loop("run", {"value": value}) as loop:
            for epoch in range(3):
                for step in loop.steps(3 * (epoch + 1)):
                    value.assign_add(1)
                    if step == stop:
                        preempt()
                value.assign(value * 10)
        return value.numpy()

    with pytest.raises(Preempted):
        attempt(stop)
    assert [attempt(None), attempt(None)] == [3330, 3330]


def test_break_finishes_the_run():
    seen = []
    for _ in range(2):
        with Loop("run", {"value": tf.Variable(0)}) as loop:
            for step in loop.steps(10):
                seen.append(step)
                if step == 2:
                    break
    assert (seen, loop.step, folders()[-1]) == ([0, 1, 2], 3, "step-00000003")


@pytest.mark.parametrize("stop", [1, 2, 4, 6, None])
def test_phases_that_end_by_break_and_the_code_after_them_run_once(stop):
    def attempt(stop):
        value = tf.Variable(0)
        with Loop("run", {"value": value}) as loop:
            for limit, last, amount in [(20, 2, 1), (20, 5, 2), (30, 7, 3)]:
                for step in loop.steps(limit):
                    value.assign_add(amount)
                    if step == stop:
                        preempt()
                    if step == last:
                        break
                value.assign(value * 10)
        return value.numpy()

    if stop is not None:
        with pytest.raises(Preempted):
            attempt(stop)
    assert [attempt(None), attempt(None)] == [3660, 3660]


def test_variables_beside_state_methods_and_inside_plain_objects():
    @dataclasses.dataclass(slots=True)
    class Holder:
        queue: collections.deque

    class Both(tf.Module):
        def __init__(self):
            self.count, self.own = 0, tf.Variable(0.0)
            self.holder = Holder(collections.deque([tf.Variable(0.0)]))
            self.average = tf.train.ExponentialMovingAverage(0.5)
            self.average.apply([self.own])

        def get_state(self):
            return self.count

        def set_state(self, count):
            self.count = count

        def __call__(self):
            self.count += 1
            self.holder.queue[0].assign_add(self.own.assign_add(1))
            self.average.apply([self.own])

    def make():
        both = Both()
        return {"both": both}, both

    expected = {"both": 6, "both/own": 6, "both/holder/queue/0": 21}
    assert assert_resumes(make) == {**expected, "both/average/averages/0": 5.015625}


@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lamb", "Lion", "Muon", "RMSprop"],
)
def test_other_unbuilt_optimizers(name):
    def make():
        state, train_step = trainer(Net(), getattr(keras.optimizers, name)())
        return state, train_step.python_function

    assert_resumes(make, stops=[0], steps=2)


def test_an_exit_in_the_middle_of_a_step_is_not_saved_as_its_end():
    value = tf.Variable(0)
    with (
        pytest.raises(SystemExit) as raised,
        Loop("run", {"value": value}, rescue="every_step") as loop,
    ):
        for step in loop.steps(10):
            value.assign_add(1)
            if step == 2:
                raise SystemExit(0)
    assert raised.value.code == 0
    assert (resilient.load("run")["value"], folders()[-1]) == (2, "step-00000002")


def test_save_takes_effect_at_the_end_of_the_step():
    value = tf.Variable(0)
    with Loop("run", {"value": value}) as loop:
        for step in loop.steps(5):
            if step == 1:
                loop.save()
            value.assign_add(1)
    assert [resilient.load("run", step)["value"] for step in (2, 5)] == [2, 5]
    with pytest.raises(ResilientError, match=r"no checkpoint of step 3. It has steps \[1, 2, 5\]"):
        resilient.load("run", 3)


def test_a_notice_in_one_loops_last_step_stops_the_next_loop():
    with Loop("first", {"value": tf.Variable(0)}) as loop:
        for _ in loop.steps(1):
            preempt()
    with pytest.raises(Preempted), Loop("second", {"value": tf.Variable(0)}) as loop:
        next(loop.steps(5))


@pytest.mark.parametrize("listed", [False, True])
def test_an_input_that_was_left_out_of_state_is_pointed_out(capsys, listed):
    data = resilient.data.indexed(np.arange(4), 2)
    with Loop("run", {"value": tf.Variable(0), "more": [data] * listed}) as loop:
        for _ in loop.steps(2):
            next(data)
    assert ("input that is not in state" in capsys.readouterr().err) != listed


def test_a_loop_needs_its_block():
    with pytest.raises(ResilientError, match="inside its block"):
        Loop("run", {"value": tf.Variable(0)}).steps(3)
