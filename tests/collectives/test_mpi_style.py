"""`MPICommunicator` beside the mpi4py that it wraps."""

from pathlib import Path

import pytest

from support import needs, open_mpi
from support.jobs import run

PROGRAM = Path(__file__).parent / "programs" / "beside_mpi4py.py"


@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, []), (2, ["--check-collectives"])])
def test_each_form_of_call_leaves_the_bytes_that_mpi4py_leaves(ranks, options):
    assert run("--nproc", ranks, *options, PROGRAM).stdout.count("the same") == ranks


def test_so_do_permuted_tensors():
    needs.package("torch")
    assert run("--nproc", 2, PROGRAM, "torch").stdout.count("the same") == 2


def test_so_it_does_on_open_mpi():
    assert open_mpi.launch(3, PROGRAM).stdout.count("the same") == 3
