import numpy as np
import pytest
import tensorflow as tf

import resilient
from resilient import ResilientError, testing
from resilient.data import indexed

ORDER = [4, 1, 0, 3, 9, 8, 2, 7, 5, 6, 2, 5, 1, 4, 0, 3, 7, 8, 9, 6]


def take(data, count):
    return np.concatenate([next(data) for _ in range(count)]).tolist()


@pytest.mark.parametrize("size", [1, 2, 17, 64, 65, 20_000])
def test_each_epoch_has_every_record_once(size):
    epochs = np.reshape(take(indexed(np.arange(size), size), 3), (3, size))
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 17 or len({tuple(epoch) for epoch in epochs}) == 3


def test_the_order_never_changes():
    """A run that is resumed after an upgrade depends on this."""
    assert take(indexed(np.arange(10), 4, seed=1), 5) == ORDER
    assert take(indexed(np.arange(10), 4, seed=2), 5) != ORDER
    assert take(indexed(np.arange(3), 2, shuffle=False), 3) == [0, 1, 2, 0, 1, 2]


def test_seeking():
    data, other = indexed(np.arange(999), 500), indexed(np.arange(999), 500)
    take(data, 40)
    other.set_state(data.get_state())
    assert take(other, 40) == take(data, 40)
    with pytest.raises(ResilientError, match=r"'records': 999.*'records': 998"):
        indexed(np.arange(998), 500).set_state(data.get_state())


def test_structures_and_random_access_sources():
    class Squares:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return {"square": index**2, "word": "a" * index}

    batch = next(indexed({"n": tf.range(5), "more": (Squares(), list("vwxyz"))}, 3))
    n = batch["n"].numpy()
    assert (batch["more"][0]["square"] == n**2).numpy().all()
    assert batch["more"][0]["word"].numpy().tolist() == [b"a" * i for i in n]
    assert batch["more"][1].numpy().tolist() == [b"vwxyz"[i : i + 1] for i in n]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (((np.zeros(3), np.zeros(4)), 2), r"\[3, 4\]"),
        ((np.zeros(0), 2), "above 0"),
        ((np.zeros(3), 0), "global_batch_size"),
        ((iter([]), 2), "__getitem__"),
        (("a/path", 2), "not str"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ResilientError, match=message):
        indexed(*arguments)


def test_a_traced_next_is_refused():
    data = indexed(np.arange(4), 2)
    with pytest.raises(Exception, match="would repeat one batch"):
        tf.function(lambda: next(data))()


def test_three_workers_share_the_same_global_batches(script):
    path = script("""
        strategy = resilient.init()
        data = resilient.data.indexed(np.arange(10), 4, seed=1)
        seen = tf.Variable(np.zeros((0,), np.int64), shape=[None])
        with resilient.Loop("run", {"data": data, "seen": seen}) as loop:
            for step in loop.steps(5):
                whole = strategy.gather(strategy.run(lambda x: x, [next(data)]), axis=0)
                seen.assign(tf.concat([seen, whole], 0))
    """)
    run = testing.run(path, workers=3, faults=[testing.Fault(2, 1)])
    assert run.exit_code == 0, run.output
    assert resilient.load("run")["seen"].tolist() == ORDER
