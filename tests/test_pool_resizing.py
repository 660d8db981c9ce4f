"""A worker's side of a pool whose number of workers changes."""

import dataclasses
import itertools
import json
import re
from signal import SIGKILL

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SCRIPTS, assert_refused, checkpoints, command, count_to, events

import resilient
from resilient import hooks
from resilient.errors import ConfigError
from resilient.runtime import counts, global_batch, strategy
from resilient.testing import Fault
from resilient.testing._run import Harness

ELASTIC = SCRIPTS / "elastic.py"
POOLED = hooks.Pooled("pool", 1, 1, (1, 2, 3), 1)


class InPool(Harness):
    def request(self, rank, plain):
        return dataclasses.replace(super().request(rank, plain), pooled=POOLED)


def start(script, argument, workers, *faults, directory=None, pool=True):
    """One attempt of a group in a pool."""
    harness = (InPool if pool else Harness)([str(script), argument], workers, None)
    harness.plan(faults, directory, cold=False, timeout=180, on_step=None)
    return harness.finish(restart=False)


def result(run):
    assert run.exit_code == 0, run.output
    return json.loads(re.search("^result (.*)", run.output, re.M)[1])


def reasons():
    return json.loads(command("status", "--json", "run"))["reasons"]


def case(how, data, *marks, **more):
    switches = json.dumps({"how": how, "data": data, **more})
    return pytest.param(switches, marks=marks, id="-".join([how, data, *more]))


LONG, EXTRA = pytest.mark.long, pytest.mark.extra


@pytest.mark.parametrize(
    "switches",
    [
        case("loop", "distributed", LONG),
        case("fit", "arrays", LONG),
        *(case("loop", data, EXTRA) for data in ("indexed", "plain", "anew", "generator")),
        *(case("fit", data, EXTRA) for data in ("indexed", "dataset", "distributed", "generator")),
        *(case(how, "whole batches", EXTRA) for how in ("loop", "fit")),
        *(case(how, "short inside", EXTRA) for how in ("loop", "fit")),
        case("fit", "arrays", EXTRA, batch_norm=True),
        *(case(how, "short inside", EXTRA, two_replicas=True) for how in ("loop", "fit")),
    ],
)
def test_a_run_that_shrinks_and_grows_ends_within_rounding(switches):
    steady = result(start(ELASTIC, switches, 1, directory="steady"))
    runs = [
        start(ELASTIC, switches, 3, Fault(0, 3)),
        start(ELASTIC, switches, 1, Fault(0, 6)),
        start(ELASTIC, switches, 2, Fault(1, 10, signal=SIGKILL)),
        start(ELASTIC, switches, 3),
    ]
    output = "".join(run.output for run in runs)
    firsts = [run.attempts[0].steps[0][:1] for run in runs]
    assert firsts[0] < firsts[1] < firsts[2] < firsts[3], output
    assert "Rescued" in runs[2].output
    resized = result(runs[-1])
    assert resized.keys() == steady.keys()
    for name, values in steady.items():
        # The lost worker took its share of the last epoch's training metrics with it.
        kept = slice(-1 if name in ("loss", "mae") else None)
        np.testing.assert_allclose(resized[name][kept], values[kept], atol=2e-6, err_msg=name)
    [reason] = [each for each in reasons() if each["reason"] != "stand_ins"]
    assert "another number of workers, so it will match" in reason["message"]
    assert not re.search("more than rounding|worker 0's values|we can't see", output)


# In one process

X = np.arange(24, dtype="float32").reshape(-1, 1) / 24
ROWS = tf.data.Dataset.from_tensor_slices((X, X))
POLICIES = tf.data.experimental.AutoShardPolicy


@pytest.fixture
def pooled(monkeypatch):
    monkeypatch.setattr(hooks.observer, "pooled", POOLED)
    monkeypatch.setattr(counts, "_products", {})


def refused(words):
    return pytest.raises(ConfigError, match=f"(?s)from 1 to 3 workers.*{words}.*--total_workers N")


def with_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def stream():
    return resilient.data.streamed(lambda _: ROWS.repeat().batch(4))


def one_step(step=lambda: None, more=None, **options):
    state = {"weight": tf.Variable(0.0), **(more or {})}
    with resilient.Loop("run", state, **options) as loop:
        for _ in loop.steps(loop.step + 1):
            step()


def fit(data, module=keras, **arguments):
    model = module.Sequential([module.Input((1,)), module.layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [resilient.keras.PreemptionCheckpoint("run")]
    model.fit(data, verbose=0, callbacks=callbacks, **arguments)


@pytest.mark.parametrize(
    "make, words",
    [
        (stream, "'data' comes from data.streamed"),
        (lambda: iter(ROWS), "'data' is an iterator that each worker has for itself"),
        (lambda: resilient.data.indexed(X, 2), "leaves no record to some of the 3 replicas"),
    ],
)
def test_input_in_state_is_refused_before_any_save(pooled, make, words):
    data = make()
    with refused(words):
        one_step(lambda: next(data), {"data": data})
    assert checkpoints() == []


def test_a_stream_outside_state_is_refused_too(pooled):
    data = stream()
    with refused("comes from data.streamed"):
        one_step(lambda: next(data))


def test_what_would_stop_at_a_resize_is_refused(pooled):
    with refused('on_inexact="stop"'):
        one_step(on_inexact="stop")
    with refused("PreemptionCheckpointHandler"):
        resilient.compat.PreemptionCheckpointHandler(None, tf.train.Checkpoint(), "run")


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda s: s.distribute_datasets_from_function(lambda _: ROWS.batch(4)), "from_function"),
        (lambda s: s.experimental_distribute_dataset(tf.data.TextLineDataset("a")), "by files"),
        (lambda s: s.experimental_distribute_dataset(with_policy(ROWS, POLICIES.OFF)), "by rows"),
        (lambda s: ROWS.shard(1, 0).batch(4), "sharded by worker"),
        (lambda s: stream(), "data.streamed"),
    ],
)
def test_batches_refuses_a_workers_own_shard(pooled, make, words):
    data = make(tf.distribute.MirroredStrategy(["CPU:0"]))
    with refused(words), resilient.Loop("run", {"weight": tf.Variable(0.0)}) as loop:
        for _ in loop.epochs(1):
            next(loop.batches(data))


def test_fit_refuses_a_workers_own_shard(pooled):
    by_files = with_policy(ROWS.batch(4), POLICIES.FILE)
    with refused("the input of fit is not split between the workers by rows"):
        fit(by_files)
    with refused("the validation data"):
        fit(ROWS.batch(4), validation_data=by_files, validation_steps=1)


@EXTRA
def test_the_fit_of_tf_keras_is_refused(pooled):
    with refused("Use Keras 3"):
        fit(ROWS.batch(4), pytest.importorskip("tf_keras"))


def test_a_pool_of_one_size_refuses_nothing(monkeypatch):
    monkeypatch.setattr(hooks.observer, "pooled", POOLED._replace(sizes=[1]))
    data = stream()
    one_step(lambda: next(data), {"data": data}, on_inexact="stop")


def test_what_is_beyond_rounding_is_said_at_the_start_and_at_a_resize(pooled, capsys, monkeypatch):
    model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)])
    model(X)
    one_step(lambda: model(X, training=True), {"model": model})
    said = capsys.readouterr().err
    assert "more than rounding: its step draws random numbers" in said
    assert "more than rounding: a BatchNormalization" in said
    assert "can't see where the steps get their batches" in said
    assert re.search("With one worker we can't tell.*(\n  .*)*\n  weight", said)
    assert events("inexact") == []
    monkeypatch.setattr(type(strategy.current()), "num_replicas_in_sync", 2)
    one_step(more={"model": model})
    [event] = events("inexact")
    assert re.search("by more than rounding: a BatchNormalization.*Dropout", event["message"])


def test_a_length_that_follows_the_count_is_refused(pooled):
    length = 6 // counts._count(2, [1, 2, 3])
    with refused("how long it trains"):
        count_to(length)
    model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    for option in ("epochs", "steps_per_epoch"):
        callback = resilient.keras.PreemptionCheckpoint(option)
        with refused("how long it trains"):
            model.fit(X, X, batch_size=3, callbacks=[callback], **{option: length})


def test_only_a_batch_size_that_follows_the_count_is_refused(pooled):
    count = counts._count(2, [1, 2, 3])
    assert 8 * count * 2 == 32 and 60 // count * count == 60 and 64 // count * count == 64
    assert 0.5 * count == 1 and count * [0] == [0, 0] and json.dumps(100 // count) == "50"
    for fixed in (60, 50, 2):
        counts.judge_batch_size(fixed)
    for size in (32, 64):
        with refused(f"global batch size, {size}, .*test_pool_resizing.py"):
            one_step(more={"data": resilient.data.indexed(X, size)})


def test_a_global_batch_is_known_however_it_is_split():
    def measure(bounds, last="e"):
        words = tf.constant(["a", "b", "c", "d", last])
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(6), [2, 0, 1, 3, 0])
        return global_batch.measure(
            [
                {"a": tf.sparse.from_dense(tf.eye(5)[i:j]), "b": (words[i:j], ragged[i:j], None)}
                for i, j in itertools.pairwise(bounds)
            ]
        )

    assert measure([0, 5]) == measure([0, 2, 5, 5]) != measure([0, 5], "f")
    assert measure([0, 5])[0] == 5


@pytest.mark.parametrize("setting", ["TF_NUM_INTRAOP_THREADS", "ONEDNN_MAX_CPU_ISA"])
def test_a_pool_of_one_size_reports_another_way_to_round(setting, monkeypatch):
    monkeypatch.setattr(hooks.observer, "pooled", POOLED._replace(sizes=[1]))
    first, other = ("4", "8") if "THREADS" in setting else ("ALL", "AVX2")
    for steps, value, found in [(1, first, 0), (2, first, 0), (3, other, 1)]:
        monkeypatch.setenv(setting, value)
        count_to(steps)
        assert [event["reason"] for event in events("inexact")] == ["other_hardware"] * found


# What only several workers show

OWN_VALUES = """
    resilient.init()
    own = tf.Variable(0)
    with resilient.Loop("run", {"own": own}, save_every_steps=4) as loop:
        for step in loop.steps(10**6):
            own.assign_add(rank * (step >= int(sys.argv[1])))
"""


def test_a_workers_own_value_is_refused_after_the_first_step(script):
    assert_refused(start(script(OWN_VALUES), "0", 2), "shared out anew:\n  own", "--total_workers")
    assert checkpoints() == []


@LONG
def test_a_value_that_differs_later_is_refused_once_it_is_saved(script):
    for _ in range(2):  # The second start finds it in the checkpoint.
        assert_refused(start(script(OWN_VALUES), "2", 2), "shared out anew:\n  own")
        assert checkpoints()[-1] >= "step-00000004"


@EXTRA
def test_a_value_that_one_worker_could_not_show_is_refused_as_the_pool_grows(script):
    path = script(OWN_VALUES.replace("Variable(0)", "Variable(rank)"))
    assert "With one worker we can't tell" in start(path, "99", 1, Fault(0, 1)).output
    assert_refused(start(path, "99", 2), "shared out anew:\n  own")


BATCHES = """
    import keras
    strategy = resilient.init()
    how, kind = sys.argv[1].split()
    workers = len(resilient.Cluster.from_env().workers) or 1
    size = 4 * strategy.num_replicas_in_sync if kind == "scaled" else 5
    size = 4 * workers if kind == "hidden" else size
    x = np.arange(48, dtype="float32").reshape(-1, 1)
    x = x[rank::workers] if kind in ("sliced", "plain") else x
    data = tf.data.Dataset.from_tensor_slices((x, x)).batch(size)
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
    if how != "loop":
        data = strategy.experimental_distribute_dataset(data) if how == "distributed" else data
        model.fit(data, epochs=2, callbacks=[resilient.keras.PreemptionCheckpoint("run")])
        sys.exit()
    data = data if kind == "plain" else strategy.experimental_distribute_dataset(data)
    with resilient.Loop("run", {"model": model}) as loop:
        for epoch in loop.epochs(2):
            for batch in loop.batches(data):
                pass
"""


@pytest.mark.parametrize(
    "argument, words",
    [
        ("loop sliced", "differs between the workers"),
        pytest.param("fit scaled", "works out its global batch size, 8,", marks=LONG),
        pytest.param("loop scaled", "works out its global batch size, 8,", marks=EXTRA),
        pytest.param("loop plain", "differs between the workers", marks=EXTRA),
        pytest.param("fit sliced", "differs between the workers", marks=EXTRA),
        pytest.param("distributed sliced", "differs between the workers", marks=EXTRA),
    ],
)
def test_batches_that_follow_the_workers_are_refused_at_the_first(script, argument, words):
    assert_refused(start(script(BATCHES), argument, 2), words, "--total_workers")


@pytest.mark.parametrize(
    "how", [pytest.param("loop", marks=LONG), pytest.param("fit", marks=EXTRA)]
)
def test_a_batch_size_whose_origin_is_hidden_is_refused_at_the_resize(script, how):
    start(script(BATCHES), f"{how} hidden", 1, Fault(0, 1))
    assert_refused(start(script(BATCHES), f"{how} hidden", 2), "gone from 4 rows to 8")


@EXTRA
@pytest.mark.parametrize(
    "argument, step",
    [("loop sliced", 1), ("loop sliced", 9), ("loop hidden", 11), ("fit sliced", 1)],
)
def test_outside_a_pool_other_batches_are_reported(script, argument, step):
    """Steps 9 and 11 are the last of an epoch."""
    start(script(BATCHES), argument, 1, Fault(0, step), pool=False)
    start(script(BATCHES), argument, 2, pool=False)
    assert "other_input" in [event["reason"] for event in events("inexact")]
