"""Interrupts a training script on real local workers, and checks that it resumes exactly.

def test_training_survives(tmp_path):
    faults = [Fault(worker=1, step=20), Fault(step=50, signal=signal.SIGKILL)]
    resilient.testing.assert_resumes("train.py", ["--steps=80"], workers=2, faults=faults)
"""

from resilient.testing._compare import assert_resumes, differences
from resilient.testing._faults import Fault
from resilient.testing._run import Run, run

__all__ = ["Fault", "Run", "assert_resumes", "differences", "run"]
