import pytest


@pytest.mark.mpi(min_size=4)
def test_sum(mpi_tmp_path):
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank) == 6
    assert len(set(MPI.COMM_WORLD.allgather(mpi_tmp_path))) == 1
