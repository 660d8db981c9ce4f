"""`resilient.testing` must be able to fail."""

import pytest

from resilient import ResilientError, testing
from resilient.testing import Fault

FORGETFUL = """
    total, count = tf.Variable(0), 0
    with resilient.Loop("mine", {"total": total, "fine": tf.Variable(1)}) as loop:
        for step in loop.steps(5):
            count += 1
            total.assign_add(count)
"""


def test_a_wrong_resume_is_found_in_scratch_directories(script, tmp_path):
    with pytest.raises(AssertionError, match=r"other values:\n  total$"):
        testing.assert_resumes(script(FORGETFUL), workers=1, faults=[Fault(step=1)])
    assert not (tmp_path / "mine").exists()


def test_a_fault_that_never_fires(script):
    with pytest.raises(AssertionError, match="never fired"):
        testing.run(script(FORGETFUL), workers=1, faults=[Fault(step=99)])


def test_a_hang(script):
    with pytest.raises(AssertionError, match="took over 1 s"):
        testing.run(script("time.sleep(600)"), workers=1, timeout=1)


def test_bad_faults(script):
    with pytest.raises(ResilientError, match="phase must be one of"):
        Fault(phase="lunch")
    with pytest.raises(ResilientError, match="isn't among 0 to 1"):
        testing.run(script(""), faults=[Fault(worker=2)])


def test_what_an_iterator_has_read_ahead_is_no_difference_but_what_it_gave_is(script):
    path = script("""
        ahead, draws = map(int, sys.argv[1:])
        dataset = tf.data.Dataset.range(100).batch(1)
        dataset = dataset.prefetch(ahead) if ahead else dataset
        plain, total = iter(dataset), tf.Variable([0], dtype=tf.int64)
        stream = resilient.data.streamed(lambda _: dataset)
        with resilient.Loop("mine", {"plain": plain, "stream": stream, "total": total}) as loop:
            for _ in loop.steps(2):
                for _ in range(draws):
                    total.assign_add(next(plain))
                    next(stream)
    """)
    for name, arguments in {"base": (0, 1), "ahead": (5, 1), "further": (0, 2)}.items():
        assert testing.run(path, arguments, workers=1, directory=name).exit_code == 0
    assert testing.differences("base", "ahead") == []
    assert testing.differences("base", "further") == ["stream", "total"]
