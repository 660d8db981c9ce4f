"""SIGTERM at every kind of moment, on real workers."""

import re

import pytest
from helpers import assert_codes, assert_exact, assert_refused, events, folders

import resilient
from resilient import testing
from resilient.testing import Fault


@pytest.mark.parametrize("workers", [1, 2, pytest.param(3, marks=pytest.mark.long)])
def test_sigterm_to_the_leader_another_all_and_twice(toy, undisturbed, workers):
    last = workers - 1
    faults = [
        Fault(0, 1),
        Fault(last, 4, attempt=1),
        Fault(0, 6, targets=range(workers), attempt=2),
        Fault(last, 8, attempt=3),
        Fault(last, phase="save", attempt=3),
    ]
    run = toy(workers, faults, steps=14)
    assert_codes(run, *[[143] * workers] * 4, [0] * workers)
    assert_exact(run, undisturbed(workers, steps=14), 14)
    assert all("finally ran" in text for attempt in run.attempts for text in attempt.output)


@pytest.mark.long
def test_cold_starts(toy, undisturbed):
    run = toy(2, [Fault(1, 4)], cold=True)
    assert_codes(run, [143, 143], [0, 0])
    assert_exact(run, undisturbed())


@pytest.mark.parametrize("worker", [0, 1])
def test_sigterm_in_init_in_the_build_and_in_a_restore(toy, undisturbed, worker):
    faults = [
        Fault(worker, phase="init"),
        Fault(worker, phase="build", attempt=1),
        Fault(worker, 5, attempt=2),
        Fault(worker, phase="restore", attempt=3),
    ]
    run = toy(2, faults)
    assert_codes(run, *[[143, 143]] * 4, [0, 0])
    assert_exact(run, undisturbed())


@pytest.mark.parametrize("worker, phase", [(1, "write"), (0, "commit")])
def test_sigterm_in_a_save(toy, undisturbed, worker, phase):
    run = toy(2, [Fault(worker, 3, phase=phase)], save_every_steps=3)
    assert_codes(run, [143, 143], [0, 0])
    assert_exact(run, undisturbed())


@pytest.mark.parametrize("worker", [0, 1])
def test_sigterm_in_the_last_step_finishes(toy, undisturbed, worker):
    run = toy(2, [Fault(worker, 11)])
    assert_codes(run, [0, 0])
    assert_exact(run, undisturbed())


def test_a_worker_blocked_in_a_collective_hears_and_answers(script):
    path = script("""
        from resilient.store import journal, run
        strategy = resilient.init()
        total = tf.Variable(0.0)

        def announce(now):
            if now:
                Path("in").write_text(str(os.getpid()))

        @tf.function
        def meet(now):
            with tf.control_dependencies([tf.numpy_function(announce, [now], [])]):
                total.assign_add(strategy.reduce("SUM", strategy.run(lambda: total + 1), None))

        with resilient.Loop("run", {"total": total}) as loop:
            for step in loop.steps(6):
                if (rank, step) == (1, 2):
                    while not (Path("in").exists() and Path("in").read_text()):
                        time.sleep(0.01)
                    os.kill(int(Path("in").read_text()), signal.SIGTERM)
                    # Worker 0 can't leave its collective until we join it.
                    while "notice" not in str(journal.read(run.resolve("run"))):
                        time.sleep(0.01)
                meet(tf.constant((rank, step) == (0, 2)))
    """)
    run = testing.run(path, timeout=60)
    assert_codes(run, [143, 143], [0, 0])
    assert [attempt.steps[0] for attempt in run.attempts] == [[0, 1, 2], [3, 4, 5]]
    assert resilient.load("run")["total"] == 3**6 - 1


def test_workers_that_meet_every_eighth_step_at_different_speeds(script):
    path = script("""
        strategy = resilient.init()
        local = tf.Variable(float(rank))
        mean = tf.function(lambda: strategy.reduce("MEAN", strategy.run(local.read_value), None))
        with resilient.Loop("run", {"local": local}) as loop:
            for step in loop.steps(36):
                local.assign(local * 0.9 + step * (rank + 1))
                time.sleep(0.04 if rank else 0.01)
                if step % 8 == 7:
                    local.assign(mean())
    """)
    faults = [Fault(1, 2), Fault(0, 13, attempt=1), Fault(1, 24, attempt=2)]
    run = testing.assert_resumes(path, faults=faults)
    assert_codes(run, *[[143, 143]] * 3, [0, 0])
    assert run.steps_lost == 0


@pytest.mark.parametrize("strategy, workers", [("multi", 2), ("mirrored", 1), ("default", 1)])
def test_a_strategy_that_the_user_made(toy, undisturbed, strategy, workers):
    switches = {"strategy": strategy, "batch_norm": True}
    run = toy(workers, [Fault(workers - 1, 4)], **switches)
    assert_codes(run, [143] * workers, [0] * workers)
    assert_exact(run, undisturbed(workers, **switches))


def test_a_sigterm_that_tensorflows_handler_took_is_recovered(toy):
    switches = {"strategy": "multi", "own_handler": True, "sigterm_before_loop": 1}
    run = toy(2, restart=False, steps=10**6, **switches)
    assert_codes(run, [143, 143])
    assert "own handler ran" in run.attempts[0].output[1]


def test_the_users_handler_runs_and_is_put_back(toy):
    run = toy(2, [Fault(1, 3)], own_handler=True, exit_code=42)
    assert_codes(run, [42, 42], [0, 0])
    assert [text.count("own handler ran") for text in run.attempts[0].output] == [0, 1]
    assert all("handler is own: True" in text for text in run.attempts[1].output)


def test_off_the_main_thread_says_that_signals_are_not_watched(toy):
    run = toy(1, strategy="default", thread=True)
    assert "Signals are not watched" in run.output
    assert folders()[-1] == "step-00000012"


def test_sigterm_to_a_forked_child_ends_the_child_and_is_no_notice(script):
    path = script("""
        import multiprocessing
        resilient.init()
        with resilient.Loop("run", {"v": tf.Variable(0)}) as loop:
            for step in loop.steps(3):
                ready = multiprocessing.Event()
                child = multiprocessing.Process(target=lambda: (ready.set(), time.sleep(60)))
                child.start()
                ready.wait()
                child.terminate()
                child.join()
                assert child.exitcode == -signal.SIGTERM
    """)
    assert_codes(testing.run(path, workers=1), [0])


@pytest.mark.parametrize("workers, culprit", [(2, 0), (3, 2)])
def test_an_exception_ends_every_worker_with_its_message(toy, workers, culprit):
    assert_refused(toy(workers, fail=[culprit, 4]), "RuntimeError: the loss is on fire")
    assert [event["reason"] for event in events("exit")] == ["error"]


def test_an_exception_during_the_grace_period_is_still_an_error(toy):
    assert_refused(toy(2, [Fault(1, 2)], fail=[1, 8], grace_period=100), "the loss is on fire")


@pytest.mark.parametrize("late", [[0, "inside"], [1, "inside"], [0, "outside"], [1, "outside"]])
def test_a_worker_finishes_late(toy, late):
    assert_codes(toy(late=late), [0, 0])


def test_a_finished_run_trains_nothing_and_a_longer_one_goes_on(toy, undisturbed):
    toy(steps=5)
    again = toy(steps=5)
    assert_codes(again, [0, 0])
    assert again.attempts[0].steps == [[], []]
    assert folders() == ["step-00000001", "step-00000005"]
    assert toy().attempts[0].steps[0] == list(range(5, 12))
    assert testing.differences("run", undisturbed()) == []


@pytest.mark.parametrize("steps", [[5, 9], [9, 5]])
def test_workers_with_different_step_counts_are_refused(toy, steps):
    assert_refused(toy(steps=steps), "same number of steps")
    assert_codes(toy(steps=5), [0, 0])  # From here, one worker has no step left to take.
    assert_refused(toy(steps=steps), "goes on. All workers must take the same number of steps")


def test_periodic_saves_retention_and_the_journal(toy):
    run = toy(2, [Fault(1, 3)], save_every_steps=5, keep=2)
    assert folders() == ["step-00000010", "step-00000012"]
    assert [event["attempt"] for event in events("start")] == [1, 2]
    assert [(e["source"], e["worker"]) for e in events("notice")] == [("SIGTERM", 1)]
    [stop] = [event["step"] for event in events("agree")]
    assert [event["step"] for event in events("restore")] == [stop]
    assert [event["step"] for event in events("save")] == sorted({1, stop, 5, 10, 12})
    assert [(e["reason"], e["code"]) for e in events("exit")] == [
        ("preempted", 143),
        ("finished", 0),
    ]
    assert re.search(r"Notice received.*Agreed on step.*Saved step.*Resumed from", run.output, re.S)
