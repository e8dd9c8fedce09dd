"""--check-collectives on torch's own back ends."""

import pytest

from support import needs
from support.jobs import ROOT, run

PROGRAM = ROOT / "tests/collectives/programs/torch_checked.py"
PASSED = "all checks passed"


@pytest.mark.slow
def test_right_calls_run_and_mismatches_raise_in_forked_ranks():
    needs.package("torch")
    job = run("--nproc", 3, "--check-collectives", "--preload", "torch,torch._dynamo", PROGRAM)
    assert job.stdout.count(PASSED) == 3
    assert job.stderr.count("It cannot check plain MPI") == 1


@pytest.mark.slow
def test_a_mismatch_in_ddps_own_calls_ends_a_job_without_preload():
    needs.package("torch")
    job = run("--nproc", 2, "--check-collectives", "--preload", "none", PROGRAM, "ddp", expect=1)
    assert job.stdout.count(PASSED) == 2
    assert "3 of torch.float16, op=SUM" in job.stderr and "3 of torch.bfloat16, op=SUM" in job.stderr


def test_a_program_is_told_that_torchs_back_ends_go_unchecked():
    assert "cannot check torch's own back ends" in run("--check-collectives", "true").stderr
