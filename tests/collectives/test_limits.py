from pathlib import Path

import psutil
import pytest

from support import needs
from support.jobs import run

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["shared-memory", "mpi"])
def test_more_than_two_to_the_31_elements_arrive(engine):
    if psutil.virtual_memory().available < 7 << 30:
        needs.lacking("7 GiB of free memory")
    script = PROGRAMS / "huge_array.py"
    assert run("--nproc", 2, script, engine).stdout.count("[4, 7, 10, 13, 16, 19]") == 2


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_dropped_splits_do_not_use_up_mpis_communicators_and_kept_ones_say_so():
    script = PROGRAMS / "many_splits.py"
    assert run("--nproc", 2, script, timeout=240).stdout.count("close() those no longer needed") == 2


def test_an_error_inside_mpi_becomes_ours():
    script = PROGRAMS / "freed_communicator.py"
    output = run("--nproc", 1, script).stdout
    assert "barrier failed" in output
    assert "all_reduce failed" in output
    assert "Invalid communicator" in output
