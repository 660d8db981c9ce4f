"""Scripts that catch errors or leave the loop early, and workers that are slow to end."""

import itertools
import signal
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


@pytest.mark.parametrize("stall_timeout", [1800, pytest.param(None, marks=pytest.mark.long)])
def test_the_chief_may_export_for_hours_inside_the_block(script, stall_timeout):
    path = script(f"""
        resilient.init()
        clock, skipped = time.monotonic, Path("skipped")
        time.monotonic = lambda: clock() + 3 * 3600 * skipped.exists()
        with resilient.Loop("run", {{"v": tf.Variable(0)}}, stall_timeout={stall_timeout}) as loop:
            for step in loop.steps(3):
                pass
            if rank == 0:
                while not Path("leaving").exists():
                    time.sleep(0.01)
                time.sleep(0.5)
                skipped.touch()
                time.sleep(2)  # time enough for a limit to strike
                Path("exported").touch()
            else:
                Path("leaving").touch()
    """)
    assert_codes(testing.run(path, restart=False), [0, 0])
    assert Path("exported").exists()
