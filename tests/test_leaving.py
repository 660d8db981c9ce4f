"""Scripts that catch errors or leave the loop early, and workers that are slow to end."""

import contextlib
import itertools
import signal
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import assert_codes, assert_same, checkpoints, events

import resilient
from resilient import testing
from resilient.errors import ConfigError
from resilient.testing import Fault

# A step has two halves with a collective between them, so a torn one shows.
CATCHES = """
    import contextlib, threading
    strategy = resilient.init()
    first, second = tf.Variable(0), tf.Variable(0)

    ones = lambda: tf.ones([1 << 22], tf.int32)
    two = tf.function(lambda: strategy.reduce("SUM", strategy.run(ones), None)[0])

    def catching(where):
        return contextlib.suppress(*[Exception] * (where == sys.argv[1]))

    with resilient.Loop("run", {"first": first, "second": second}, rescue=RESCUE) as loop:
        with catching("for"):
            for step in loop.steps(12):
                with catching("step"):
                    first.assign_add(2)
                    if (rank, step) == (1, 5) and not Path("struck").exists():
                        Path("struck").touch()
                        STRIKE
                    second.assign_add(two())
"""
# Inside the collective, so that the peer's fails before anything else has told it of the loss.
KILL = "threading.Timer(0.002, os.kill, [os.getpid(), signal.SIGKILL]).start()"


@pytest.mark.parametrize(
    "where, rescue",
    [("step", True), ("for", True), pytest.param("step", "every_step", marks=pytest.mark.long)],
)
def test_a_caught_error_of_a_collective_is_never_saved(script, where, rescue):
    path = script(CATCHES.replace("RESCUE", repr(rescue)).replace("STRIKE", KILL))
    run = testing.run(path, [where])
    assert_codes(run, [143, -9], [0, 0])
    assert resilient.load("run") == {"first": 24, "second": 24}


def test_collectives_that_fail_with_every_worker_alive(script):
    strike = 'loop._engine._service.abort_collectives("the connection was reset")'
    body = CATCHES.replace("RESCUE", "True").replace("STRIKE", strike)
    body = body.replace("(rank, step) == (1, 5)", "step == 5").replace('"struck"', 'f"at{rank}"')
    assert_codes(testing.run(script(body), ["step"]), [143, 143], [0, 0])
    assert resilient.load("run") == {"first": 24, "second": 24}


def wrapped(steps):
    """As a progress bar does."""
    try:
        for step in steps:  # noqa: UP028
            yield step
    finally:
        wrapped.closed = True


def train(wrap, leave):
    first, second = tf.Variable(0), tf.Variable(0)
    with resilient.Loop("run", {"first": first, "second": second}, save_every_steps=2) as loop:
        try:
            for _ in wrap(loop.steps(9)):
                first.assign_add(1)
                if loop.step == 4 and leave == "raise":
                    raise ValueError
                second.assign_add(1)
                if loop.step == 4 and leave == "break":
                    break
                if loop.step == 4 and leave == "return":
                    return
        except ValueError:
            pass


WRAPS = {"plain": lambda steps: steps, "enumerate": enumerate, "generator": wrapped}


@pytest.mark.parametrize("wrap", WRAPS)
def test_an_exception_around_the_for_does_not_finish_the_run(wrap, caplog):
    train(WRAPS[wrap], "raise")
    assert "THE RUN IS NOT FINISHED" in caplog.text
    assert resilient.load("run") == {"first": 4, "second": 4}
    assert events("exit")[-1]["reason"] == "abandoned"
    train(WRAPS[wrap], None)
    assert resilient.load("run") == {"first": 9, "second": 9}


@pytest.mark.parametrize("wrap, leave", [*itertools.product(WRAPS, ["break"]), ("plain", "return")])
def test_leaving_on_purpose_finishes_it(wrap, leave, caplog):
    train(WRAPS[wrap], leave)
    train(WRAPS[wrap], None)
    assert resilient.load("run") == {"first": 5, "second": 5}
    assert "NOT FINISHED" not in caplog.text


@pytest.mark.parametrize("fails", [False, True])
def test_input_that_ends_before_the_steps(fails, caplog):
    def data():
        yield from range(5)
        if fails:
            raise ValueError

    train(lambda steps: zip(data(), steps, strict=False), None)
    assert ("NOT FINISHED" in caplog.text) == fails
    assert checkpoints()[-1] == ("step-00000004" if fails else "step-00000005")


def test_steps_that_are_kept_can_be_taken_in_parts():
    total = tf.Variable(0)
    loop = resilient.Loop("run", {"total": total})
    with loop, contextlib.closing(loop.steps(9)) as steps:
        for _ in range(4):
            for step in itertools.islice(steps, 3):
                total.assign_add(step)
    assert resilient.load("run")["total"] == 36 and checkpoints()[-1] == "step-00000009"


def test_a_break_out_of_a_wrapper_that_is_kept():
    total = tf.Variable(0)
    with resilient.Loop("run", {"total": total}) as loop:
        bar = wrapped(enumerate(loop.steps(9)))
        for _, step in bar:
            total.assign_add(1)
            if step == 4:
                break
    assert resilient.load("run")["total"] == 5 and events("exit")[0]["reason"] == "finished"


def test_sys_exit_after_a_break():
    with pytest.raises(SystemExit), resilient.Loop("run", {"value": tf.Variable(0)}) as loop:
        for step in loop.steps(9):
            if step == 4:
                break
        sys.exit(0)
    assert checkpoints()[-1] == "step-00000005" and events("exit")[0]["reason"] == "finished"


@pytest.mark.parametrize("when", [pytest.param("before", marks=pytest.mark.long), "after"])
def test_only_one_worker_catches_an_exception_around_the_for(script, when):
    """`when` is in relation to the step's collective, in which the other would wait."""
    path = script("""
        strategy = resilient.init()
        total = tf.Variable(0)

        def fail(when):
            if (rank, loop.step, when) == (1, 5, sys.argv[1]) and not Path("failed").exists():
                Path("failed").touch()
                raise KeyError

        with resilient.Loop("run", {"total": total}, stall_timeout=None) as loop:
            try:
                for step in loop.steps(9):
                    fail("before")
                    total.assign_add(strategy.reduce("SUM", strategy.run(lambda: 1), None))
                    fail("after")
            except KeyError:
                pass
    """)
    run = testing.run(path, [when], timeout=120)
    assert_codes(run, [143, 143], [0, 0])
    assert resilient.load("run")["total"] == 18


def test_a_handler_counts_no_step_whose_collective_has_failed(script):
    path = script("""
        from resilient.compat import PreemptionCheckpointHandler
        strategy = resilient.init()
        total = tf.Variable(0)
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(total=total), "run", 1)
        handler = PreemptionCheckpointHandler(strategy.cluster_resolver, manager)

        def step():
            try:
                total.assign_add(strategy.reduce("SUM", strategy.run(lambda: 1), None))
            except tf.errors.OpError:
                pass

        while handler.total_run_calls < 9:
            handler.run(step)
        if rank == 0:
            manager.save()
        print("total", int(total))
    """)
    run = testing.run(path, faults=[Fault(1, 4, signal=signal.SIGKILL)])
    assert_codes(run, [42, -9], [0, 0])
    assert run.output.count("total 18") == run.output.count("total ") == 2


def test_steps_do_not_go_on_after_a_torn_one():
    with pytest.raises(ConfigError, match="catch its exception inside"):  # noqa: SIM117
        with resilient.Loop("run", {"value": tf.Variable(0)}) as loop:
            with pytest.raises(ZeroDivisionError):
                for step in loop.steps(5):
                    print(1 / (2 - step))
            next(loop.steps(5))


@pytest.mark.long
@pytest.mark.parametrize("worker", [0, 1])
def test_a_worker_freezes_after_the_last_step(toy, undisturbed, worker):
    run = toy(2, [Fault(worker, phase="exit", signal=signal.SIGSTOP)])
    assert run.attempts[0].exit_codes == [[-9, 0], [0, -9]][worker], run.output
    assert_same(run, undisturbed())
    assert run.steps_lost == 0


EXPORTS = """
    strategy = resilient.init()
    clock, skipped = time.monotonic, Path("skipped")
    time.monotonic = lambda: clock() + 3 * 3600 * skipped.exists()

    def export(*_):
        if rank == 0:
            while not Path("leaving").exists():
                time.sleep(0.01)
            time.sleep(0.5)
            skipped.touch()
            time.sleep(1)  # time enough for a limit to strike
            Path("exported").touch()
        Path("leaving").touch()

    if sys.argv[1] == "fit":
        import keras
        with strategy.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        ours = resilient.keras.PreemptionCheckpoint("run")
        theirs = keras.callbacks.LambdaCallback(on_train_end=export)
        model.fit(np.ones((8, 1)), np.ones((8, 1)), batch_size=4, callbacks=[theirs, ours])
    else:
        options = {"stall_timeout": None} if sys.argv[1] == "no limit" else {}
        with resilient.Loop("run", {"value": tf.Variable(0)}, **options) as loop:
            for step in loop.steps(5):
                if (step, sys.argv[1]) == (3, "break"):
                    break
            export()
"""


@pytest.mark.parametrize(
    "end",
    ["last step", "break", *(pytest.param(e, marks=pytest.mark.long) for e in ("no limit", "fit"))],
)
def test_the_chief_may_export_for_hours_after_training(script, end):
    assert_codes(testing.run(script(EXPORTS), [end], restart=False), [0, 0])
    assert Path("exported").exists()
