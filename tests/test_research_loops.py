import pytest
from helpers import SCRIPTS, assert_exact

import resilient
from resilient import testing
from resilient.testing import Fault

RESEARCH = SCRIPTS / "research.py"


@pytest.mark.long
@pytest.mark.parametrize("workers", [1, 2])
def test_a_research_loop_resumes_exactly(toy, undisturbed, workers):
    run = toy(workers, [Fault(workers - 1, 4)], script=RESEARCH)
    assert_exact(run, undisturbed(workers, script=RESEARCH))
    assert "never made again" not in run.output
    saved = [resilient.load("run", worker=rank) for rank in range(workers)]
    assert {"optimizers/0/m/3", "optimizers/1/slots/1"} <= saved[0].keys()
    assert [len(arrays["walkers"]) for arrays in saved] == [6, 7][:workers]
    total = sum(arrays["metrics/1"] for arrays in saved)
    assert f" {total}\n" in run.attempts[-1].output[0]


@pytest.mark.long
def test_the_randomness_that_the_manual_calls_unsavable(toy, undisturbed):
    run = toy(1, [Fault(0, 4)], script=RESEARCH, unsavable=True)
    assert run.exit_code == 0, run.output
    differing = testing.differences("run", undisturbed(1, script=RESEARCH, unsavable=True))
    unsavable = [name for name in resilient.load("run") if "unsavable" in name]
    assert len(unsavable) == 5
    assert {name for name in differing if name.startswith("sums")} == set(unsavable)
