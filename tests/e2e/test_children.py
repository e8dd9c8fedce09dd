"""A rank's children leave its MPI and its State alone, unless one of them is its real program."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import needs
from support.jobs import ROOT, run

PROGRAMS = ROOT / "tests/programs/children"
SHELL = ["sh", "-c", '"$0" "$1"; exit $?', sys.executable]


@pytest.mark.parametrize("start", ["at-import", "late"])
def test_children_of_an_mpi4py_script_end_with_their_own_status_and_output(start):
    job = run("--nproc", 2, PROGRAMS / "of_mpi4py.py", start)
    for line in ("forked [0, 7, 1]", "started [12, 11, 11]", "run [11, 11]"):
        assert line in job.stdout
    assert (job.stdout.count("flushed at exit"), job.stdout.count("sum 2")) == (3, 2)


@pytest.mark.parametrize("wrapper", [[], SHELL], ids=["script", "behind-a-shell"])
def test_a_child_that_uses_what_is_the_ranks_is_refused(wrapper):
    job = run("--nproc", 2, *wrapper, PROGRAMS / "of_dlaunch.py", *[] if wrapper else ["runner"])
    assert job.stdout.count("refused:") == job.stdout.count("the rank's own process") == 9
    assert (wrapper or "a worker's world has 1" in job.stdout) and "status 3" in job.stdout
    assert job.stdout.count("sums [2.] [2.]") == 2


@pytest.mark.slow
def test_children_of_a_torch_rank_leave_its_calls_alone():
    needs.package("torch")
    job = run("--nproc", 2, PROGRAMS / "of_torch.py")
    assert all(text in job.stdout for text in ("loaded 6", "not in a forked child", "status 3"))
    assert job.stdout.count("sum 2.0") == 2


@pytest.mark.parametrize("way", ["child", "fork", "exec", "exec-after-mpi"])
def test_a_rank_may_leave_mpi_to_its_real_program(way):
    assert run("--nproc", 2, PROGRAMS / "real_program.py", way).stdout.count("sum 2") == 2


def test_a_child_of_a_c_rank_cannot_take_over_its_mpi(tmp_path):
    needs.program("cc")
    mpicc, made = Path(sys.executable).with_name("mpicc"), tmp_path / "of_c"
    subprocess.run([mpicc, PROGRAMS / "of_c.c", "-o", made], check=True, timeout=60)
    job = run("--nproc", 2, "sh", "-c", '"$0" "$0" && "$0"', made)  # and a later program is the rank again
    assert job.stdout.count("child failed 1, without PMI_FD 0") == job.stdout.count("sum 1") == 2
    assert job.stdout.count("sum 2") == 4


@pytest.mark.parametrize("library", ["mpich", "openmpi"])
def test_a_fork_exits_under_mpiexec(library):
    python = Path(needs.side_python(library) if library == "openmpi" else sys.executable)
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,sm"] * (library == "openmpi")
    command, env = [python.with_name("mpiexec"), *options], {"PYTHONPATH": str(ROOT / "src")}
    job = run("-n", 2, python, PROGRAMS / "one_fork.py", command=command, env=env)
    assert job.stdout.count("statuses [5, 5]") == 2


def test_a_forks_failure_does_not_abort_a_job_under_mpi4pys_runner():
    assert run("--nproc", 2, "-m", "mpi4py", PROGRAMS / "one_fork.py").stdout.count("statuses [5, 5]") == 2
