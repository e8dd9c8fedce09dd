"""Reading other launchers' variables, and the choice of an MPI library."""

import os
from pathlib import Path

import pytest

from dlaunch import DlaunchError
from dlaunch.collectives.launcher_env import find_launcher
from dlaunch.collectives.pmi.protocol import blocks
from support import needs
from support.jobs import run

PROGRAMS = Path(__file__).parent / "programs"

STEP = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2"
TORCHRUN = "TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"


def launcher_of(variables, monkeypatch):
    for word in variables.split():
        monkeypatch.setenv(*word.split("="))
    found = find_launcher()
    return found and (found.launcher.name, *found[1:])


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_JOB_ID=1 SLURM_PROCID=0 SLURM_NTASKS=4", None),
        (f"{STEP} SLURM_STEP_ID=4294967290", None),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=2(x2),3", ("srun", 5, 7, (1, 3))),
        (f"{STEP} RANK=5 WORLD_SIZE=7 PMI_RANK=5 PMI_SIZE=7", ("srun", 5, 7, None)),
        (f"{STEP} {TORCHRUN}", ("torchrun", 3, 4, (1, 2))),
        ("PMI_SIZE=1", ("MPICH's mpiexec", 0, 1, (0, 1))),
    ],
)
def test_the_variables_give_the_launcher_and_rank(variables, expected, monkeypatch):
    assert launcher_of(variables, monkeypatch) == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (f"{TORCHRUN} RANK=4", "RANK=4 is not below"),
        (f"{TORCHRUN} WORLD_SIZE=many", "WORLD_SIZE is 'many'"),
        ("PADDLE_TRAINERS_NUM=2", "PADDLE_TRAINER_ID is not set"),
        ("PMIX_RANK=1", "not one that dlaunch.init"),
    ],
)
def test_variables_that_give_no_rank_are_refused(variables, words, monkeypatch):
    with pytest.raises(DlaunchError, match=words):
        launcher_of(variables, monkeypatch)


def test_nodes_are_told_to_mpi_in_runs():
    assert blocks([0, 0, 1, 1, 2]) == [(0, 2, 2), (2, 1, 1)]
    assert blocks([0, 1, 0, 1, 0]) == [(0, 2, 1), (0, 2, 1), (0, 1, 1)]


def test_a_sites_mpi_replaces_the_bundled_one():
    library = Path(needs.side_python("oneccl")).parents[1] / "lib/libmpi.so.12"
    script = PROGRAMS / "which_mpi.py"
    job = run("--nproc", 2, script, env={"MPI4PY_LIBMPI": str(library)})
    assert job.stdout.count(f"[2.] {os.path.realpath(library)}\n") == 2
