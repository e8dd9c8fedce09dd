import psutil
import pytest

from support import needs
from support.jobs import run, write_script


@pytest.mark.parametrize("engine", ["shared-memory", "mpi"])
def test_more_than_two_to_the_31_elements_arrive(engine, tmp_path):
    if psutil.virtual_memory().available < 7 << 30:
        needs.lacking("7 GiB of free memory")
    script = write_script(
        tmp_path,
        """
        import sys, numpy as np, dlaunch
        if sys.argv[1] == "mpi":
            sys.modules["dlaunch.collectives.engines.shared.native"] = None
        comm = dlaunch.init()
        x = np.zeros(2**31 + 5, np.uint8)
        marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, 2**31 + 4]
        x[marks] = np.arange(1, 7) * (comm.rank + 1)
        comm.all_reduce(x, out=x)
        assert x[marks].tolist() == [3, 6, 9, 12, 15, 18] and np.count_nonzero(x) == 6
        x[marks] += comm.rank
        comm.broadcast(x, root=1, out=x)
        print(x[marks].tolist())
        """,
    )
    assert run("--nproc", 2, script, engine).stdout.count("[4, 7, 10, 13, 16, 19]") == 2


def test_dropped_splits_do_not_use_up_mpis_communicators_and_kept_ones_say_so(tmp_path):
    script = write_script(
        tmp_path,
        """
        import dlaunch
        comm = dlaunch.init()
        for _ in range(2100):
            comm.split(0).barrier()
        try:
            kept = [comm.split(0) for _ in range(2100)]
        except dlaunch.DlaunchError as error:
            print(error)
        """,
    )
    assert run("--nproc", 2, script).stdout.count("close() those no longer needed") == 2


def test_an_error_inside_mpi_becomes_ours(tmp_path):
    script = write_script(
        tmp_path,
        """
        import numpy as np, dlaunch
        from mpi4py import MPI
        raw = MPI.COMM_WORLD.Dup()
        comm = dlaunch.MPICommunicator(raw)
        raw.Free()
        for call in (comm.Barrier, lambda: comm.Allreduce(np.ones(1), np.ones(1))):
            try:
                call()
            except dlaunch.DlaunchError as error:
                print(error)
        """,
    )
    output = run("--nproc", 1, script).stdout
    assert "barrier failed" in output
    assert "all_reduce failed" in output
    assert "Invalid communicator" in output
