"""Slurm's ways to ask for GPUs: on the real Slurm, and by the variables that newer versions set."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

import pytest

from support import devices
from support.jobs import Job, run, write_script
from support.programs import program
from support.slurm import Slurm

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytestmark = pytest.mark.usefixtures("no_device_settings")

SHOW = program("devices/show_gpus.py")
VERSIONS = ("23.11", "24.11", "25.05")
TWO_EACH = "node0:0 node0:1 node1:0 node1:1"
NOTICE = "running on the CPU"


def recorded(version, command, request, task=0):
    with open(Path(__file__).with_name("slurm_environments") / f"{version}.toml", "rb") as file:
        table = tomllib.load(file)[command]
    pairs = (word.split("=", 1) for word in f"{table['always']} {table[request]}".split())
    return {name: value.split("|")[-task] for name, value in pairs}


def gpus(output):
    return re.findall(r"gpus: (.*)", output)


@pytest.fixture(scope="module")
def batch(two_hosts):
    """Runs a script on two nodes, each of three GPUs of one type and two of another."""

    def submit(shape, script):
        settings = shlex.join(map("=".join, devices.nvidia(5).items()))
        job = slurm.submit("--nodes=2", *shape.split(), "--wrap", f"export {settings}; {script}")
        assert job.wait() == 0, job.output
        return job.output

    with Slurm(two_hosts, gpus=("a100",) * 3 + ("v100",) * 2) as slurm:
        yield submit


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("--ntasks-per-node=2 --gpus-per-task=v100:1", "node0:3 node0:4 node1:3 node1:4"),
        ("--ntasks=4 --ntasks-per-gpu=1", TWO_EACH),
        ("--gpus=a100:5 --cpus-per-gpu=1", "node0:0 node0:1 node0:2 node1:0 node1:1"),
    ],
)
def test_each_agent_gets_all_the_gpus_that_the_job_has_on_its_node(batch, shape, expected):
    output = batch(shape, f"dlaunch {SHOW}")
    assert gpus(output) == [expected] and "Ignoring" not in output


def test_fewer_nodes_than_the_job_has_get_their_part_of_its_total(batch):
    as_under_salloc = "env -u SLURMD_NODENAME"
    output = batch("--gpus=v100:4", f"{as_under_salloc} dlaunch --nnodes 1 {SHOW}")
    assert gpus(output) == ["node0:3 node0:4"]
    assert "SLURM_GPUS_PER_SOCKET" not in output


def test_a_newer_slurms_request_reaches_the_step_and_its_variables_the_ranks(batch):
    shape = "--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1"
    request = recorded("25.05", "sbatch", shape)["SLURM_TRES_PER_TASK"]
    script = f"unset SLURM_GPUS_PER_TASK; export SLURM_TRES_PER_TASK={request}; dlaunch -n 3 {SHOW}"
    output = batch(shape, script)
    assert gpus(output) == ["node0:0 node0:1 node1:0"]
    assert {"SLURM_CPUS_PER_TASK=2", f"SLURM_TRES_PER_TASK={request}"} <= set(output.split())


def test_the_line_that_replaces_several_tasks_gets_all_gpus(batch):
    script = f"said=$(srun dlaunch {SHOW} 2>&1); echo \"$said\" | grep -m1 '^    ' | sh"
    output = batch("--ntasks=4 --ntasks-per-gpu=1", script)
    assert gpus(output) == [TWO_EACH]


def test_tasks_take_the_gpus_that_srun_binds_them_to(batch):
    output = batch("--ntasks-per-node=2 --gres=gpu:2", f"srun --gpu-bind=single:1 python {SHOW}")
    assert gpus(output) == [TWO_EACH] and NOTICE not in output


def test_tasks_and_ranks_that_share_a_gpu_are_told_once(batch):
    output = batch("--gres=gpu:1 --ntasks-per-gpu=2", f"srun python {SHOW}; dlaunch {SHOW}")
    assert gpus(output) == ["node0:cpu node0:cpu node1:cpu node1:cpu"] * 2
    of_tasks, of_ranks = re.findall(f"{NOTICE}.*", output)
    assert "has 2 ranks and 1 GPU is visible" in of_tasks and "DEVICE=cpu silences" in of_tasks
    assert "Use --nproc 1, or ask Slurm for a GPU for each rank; --device cpu" in of_ranks


# What a step must say to get the job's GPUs, as the real Slurm shows above. With nothing, it inherits.
STEPS = {
    "--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1": ["--gpus-per-node=2"],
    "--ntasks-per-node=2 --gpus-per-task=a100:1": ["--gpus-per-node=a100:2"],
    "--ntasks-per-node=2 --gpus-per-node=2 --gpu-bind=closest": ["SLURM_GPUS_PER_NODE=2"],
    "--gpus=4 --cpus-per-gpu=1": ["SLURM_GPUS_PER_SOCKET=1"],
    "--ntasks=4 --ntasks-per-gpu=1": ["SLURM_GPUS_PER_SOCKET=1"],
    "--gres=gpu:2": [],
}


@pytest.fixture
def step_for(tmp_path):
    """The options and variables with which the command asks srun for GPUs, or for shares of a task."""
    write_script(tmp_path, '#!/bin/sh\nprintf "%s\\n" "$@"; /usr/bin/env', "srun").chmod(0o755)
    asking = r"^(?:--g[pr]|SLURM_(?:GPUS=|GPUS_PER|GPU_BIND|TRES_|CPUS_PER|NTASKS_PER)).*"
    return lambda env: re.findall(asking, run(SHOW, env={**env, "PATH": str(tmp_path)}).stdout, re.MULTILINE)


@pytest.mark.parametrize("command", ["sbatch", "salloc"])
@pytest.mark.parametrize("version", VERSIONS)
def test_the_step_of_a_recorded_job(step_for, version, command):
    assert {request: step_for(recorded(version, command, request)) for request in STEPS} == STEPS


def test_a_dry_run_shows_a_request_that_is_made_by_variables(step_for, tmp_path):
    env = {**recorded("25.05", "sbatch", "--gpus=4 --cpus-per-gpu=1"), "PATH": str(tmp_path)}
    plan = run("--dry-run", SHOW, env=env).stdout
    assert "srun gets no SLURM_CPUS_PER_GPU, no SLURM_GPUS, SLURM_GPUS_PER_SOCKET=1." in plan


def test_several_resources_of_a_task_are_all_asked_for(step_for):
    env = recorded("24.11", "sbatch", "--ntasks-per-node=2 --gpus-per-task=a100:1")
    env["SLURM_TRES_PER_TASK"] = "gres/gpu:1g.5gb=2,license/solver=1,gres/gpu:2080:1,gres/nic,cpu=2"
    assert step_for(env) == ["--gpus-per-node=1g.5gb:4,2080:2", "--gres=nic:2"]


TASKS = {
    "--cpus-per-task=2 --gpus-per-task=1": ["0", "1"],
    "--gpus-per-task=a100:2": ["0", "2"],
    "--gpus-per-task=1 --gpu-bind=none": ["0", "1"],
    "--gres=gpu:2 --gpu-bind=single:1": ["0", "1"],
    "--gres=gpu:2": ["0", "1"],
    "--gres=gpu:1": ["cpu", "cpu"],
}


@pytest.mark.parametrize("version", VERSIONS)
def test_init_in_recorded_tasks(two_hosts, version):
    for step, (request, expected) in enumerate(TASKS.items(), 10 * VERSIONS.index(version)):
        with contextlib.ExitStack() as stack:
            envs = [{**devices.nvidia(4), **recorded(version, "srun", request, task)} for task in (0, 1)]
            options = {"command": [sys.executable, SHOW], "wrap": two_hosts.hosts[0].wrap}
            jobs = [
                stack.enter_context(Job(env={**env, "SLURM_STEP_ID": str(step)}, **options)) for env in envs
            ]
            statuses = [job.wait() for job in jobs]
        output = "".join(job.output for job in jobs)
        assert statuses == [0, 0], output
        assert re.findall(r"node0:(\w+)", *gpus(output)) == expected, request
        assert output.count(NOTICE) == ("cpu" in expected), output
