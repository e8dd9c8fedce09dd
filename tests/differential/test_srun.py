"""On a real Slurm: dlaunch in the place of srun, and the other launchers' usual recipes."""

import re
import shlex

import pytest

from support.tools import script

SHOW = shlex.quote(str(script("show_variables.py")))
TASK = " ".join(f"SLURM_{name}" for name in ("PROCID", "LOCALID", "NODEID", "NTASKS", "NNODES", "GTIDS"))
TASK += " SLURM_TASKS_PER_NODE SLURM_STEP_NUM_TASKS"


def batch(slurm, shape, *lines):
    """The output of each line of one batch script."""
    job = slurm.submit(*shape.split(), "--wrap", "set -e; " + "; echo next line; ".join(lines))
    assert job.wait(110) == 0, job.output
    return job.output.split("next line\n")


def results(output):
    return sorted(re.findall(r"result: (.*)", output))


def places(output):
    """Each host with its variables, without the folder."""
    return [" ".join([words[0], *words[2:]]) for words in map(str.split, results(output))]


@pytest.mark.parametrize("shape", ["-N2 -n3", "-N2 --ntasks-per-node=2"])
def test_ranks_have_the_task_ids_that_srun_would_give_them(slurm, shape):
    theirs, ours = batch(slurm, shape, f"srun python {SHOW} {TASK}", f"dlaunch python {SHOW} {TASK}")
    assert results(ours) == results(theirs) and len(set(results(ours))) > 2


def test_a_rank_can_start_steps_even_if_the_ranks_outnumber_the_cpus(slurm):
    nested = shlex.quote(str(script("nested_srun.py")))
    theirs, ours = batch(slurm, "-N2", f"srun -O -n4 python {nested}", f"dlaunch --nproc 2 {nested}")
    assert results(ours) == results(theirs) == ["-N1 -n1 node0", "node0 node0 node1 node1"]


def test_the_recipes_of_torchrun_and_paddle_run_under_srun(slurm):
    head, show = slurm.cluster.hosts[0].address, f"{SHOW} RANK WORLD_SIZE SLURM_PROCID"
    static = f"dlaunch --nnodes 2 --nproc_per_node 2 --master_addr {head}"
    c10d = f"dlaunch --nnodes 2 --nproc_per_node 2 --rdzv_backend c10d --rdzv_endpoint {head}:29500"
    step = "srun -N1 -n1 -w node$n"
    outputs = batch(
        slurm,
        "-N2 --ntasks-per-node=1",
        f"srun {c10d} --rdzv_id $$ {show}",
        f"{c10d} {show}",
        f"srun sh -c '{static} --node_rank $SLURM_NODEID {show}'",
        f"for n in 0 1; do {step} {static} --node_rank $n {show} & done; wait",
        f"srun sh -c 'dlaunch --master {head}:8090 --nnodes 2 --rank $SLURM_NODEID --gpus 0,1 {show}'",
    )
    for index, output in enumerate(outputs):
        tasks = (0, 0, 0, 0) if index == 3 else (0, 0, 1, 1)  # as under torchrun, they are the launchers'
        assert places(output) == [f"node{rank // 2} {rank} 4 {task}" for rank, task in enumerate(tasks)], (
            output
        )
    assert outputs[1].count("runs unauthenticated") == 1


def test_mpiexecs_ranks_fill_the_tasks_and_standalone_tasks_stay_apart(slurm):
    show, nested = f"{SHOW} RANK WORLD_SIZE", shlex.quote(str(script("nested_srun.py")))
    (slurm.cluster.folder / "there").mkdir()
    uneven, one_node, apart, warned = batch(
        slurm,
        "-N2 --ntasks-per-node=2",
        f"dlaunch -n 3 -wdir there {show}",
        f"dlaunch -n 2 -ppn 2 {show}",
        f"srun -n2 --ntasks-per-node=1 dlaunch --standalone {show}",
        f"dlaunch --nproc_per_node 3 --dry-run {nested}",
    )
    assert results(uneven) == ["node0 there 0 3", "node0 there 1 3", "node1 there 2 3"]
    assert places(one_node) == ["node0 0 2", "node0 1 2"]
    assert places(apart) == ["node0 0 1", "node1 0 1"]
    assert "nested_srun.py reads SLURM_PROCID" in warned
