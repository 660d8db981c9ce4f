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
