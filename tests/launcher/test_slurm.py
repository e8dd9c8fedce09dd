"""What dlaunch makes of Slurm's variables. tests/e2e/test_slurm.py has the real Slurm."""

import os
import sys

import click
import pytest

from dlaunch.collectives.environment import NODE_MARK
from dlaunch.collectives.slurm import expand, store_port
from dlaunch.launcher.cli import options
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.schedulers.slurm import placement

BATCH = {
    "SLURM_JOB_ID": "41",
    "SLURM_JOB_NODELIST": "n[08-10]",
    "SLURMD_NODENAME": "n08",
    "SLURM_NTASKS": "6",
    "SLURM_TASKS_PER_NODE": "2(x3)",
    "PATH": "/nowhere",
}
STEP = {
    **BATCH,
    "SLURM_STEP_ID": "3",
    "SLURM_STEP_NODELIST": "n[09-10]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
}


@pytest.fixture
def adapt(monkeypatch):
    def adapt(line, env, **more):
        monkeypatch.setattr(os, "environ", {**env, **more})
        monkeypatch.setattr(sys, "argv", ["dlaunch", *line.split()])
        command = click.Command("dlaunch", {"allow_interspersed_args": False}, params=options.run_options())
        request = LaunchRequest.from_options(command.make_context("dlaunch", line.split()).params)
        return vars(placement.resolve(request))

    return adapt


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a.b-c", "a.b-c"),
        ("n[01-03,7],m", "n01 n02 n03 n7 m"),
        ("n[9-10],n[099-100]-ib", "n9 n10 n099-ib n100-ib"),
        ("gpu[1-2]x[1,3]", "gpu1x1 gpu1x3 gpu2x1 gpu2x3"),
    ],
)
def test_host_lists_keep_their_order_and_padding(text, names):
    assert expand(text) == names.split()


@pytest.mark.parametrize(
    "text",
    ["", "a,,b", "n[", "n]", "n[]", "n[[1]]", "n[a]", "n[3-1]", "n[0-99999999999]", "n[0-999][0-999]"],
)
def test_a_malformed_or_boundless_host_list_is_refused(text):
    with pytest.raises(ValueError):
        expand(text)


def test_a_task_takes_its_place_from_the_step_and_not_from_the_job(adapt):
    values = adapt("train.py", STEP)
    assert (values["nnodes"], values["node_rank"], values["job_id"]) == ((2, 2), 1, "41")
    assert values["store"].startswith("tcp://n09:")
    assert values["expected_hosts"] == ("n09", "n10")


def test_nearby_jobs_steps_and_requeues_have_ports_of_their_own():
    ports = [
        store_port(job, step, requeues)
        for job in range(7000, 7020)
        for step in range(20)
        for requeues in range(3)
    ]
    assert len(set(ports)) == len(ports)
    assert all(1024 < port < 29400 for port in ports)


def test_options_that_fit_win(adapt):
    values = adapt("--nnodes 1:2 --nproc 8 --node-rank 0 --store tcp://a:1 train.py", STEP)
    assert [values[name] for name in ("nnodes", "nproc", "node_rank", "store")] == [(1, 2), 8, 0, "tcp://a:1"]


def test_steps_that_could_share_a_store_have_different_ids(adapt):
    assert adapt("--store redis://r train.py", STEP)["job_id"] == "41.3"


def test_a_named_job_on_a_named_store_may_span_allocations(adapt):
    values = adapt("--nnodes 4 --store redis://r --job-id big train.py", STEP)
    assert (values["nnodes"], values["node_rank"], values["job_id"]) == ((4, 4), None, "big")


def test_a_launch_inside_a_rank_is_a_job_of_its_own(adapt):
    assert adapt("train.py", STEP, **{NODE_MARK: "x"})["nnodes"] is None


def test_an_explicit_auto_is_not_replaced_by_the_tasks(adapt):
    assert adapt("--nnodes 1 train.py --nproc 5", BATCH)["nproc"] == 2
    assert adapt("--nnodes 1 --nproc auto train.py", BATCH)["nproc"] is None


@pytest.mark.parametrize(
    ("line", "env", "mended"),
    [
        ("--nnodes=4 -v train.py --nnodes 4", BATCH, "dlaunch -v train.py --nnodes 4"),
        ("train.py", {**BATCH, "DLAUNCH_NNODES": "4"}, "env -u DLAUNCH_NNODES dlaunch train.py"),
        ("--nproc 3 train.py", BATCH, "dlaunch train.py"),
        ("--node-rank 0 train.py", BATCH, "dlaunch train.py"),
        ("--nnodes 1 train.py", STEP, "srun --nodes=2 --ntasks=2 --ntasks-per-node=1 dlaunch train.py"),
        ("train.py", BATCH, "srun --nodes=3 --ntasks=3 --ntasks-per-node=1 dlaunch --nproc 2 train.py"),
    ],
)
def test_a_refusal_ends_with_the_line_to_use(adapt, line, env, mended):
    with pytest.raises(RequestError) as refusal:
        adapt(line, env)
    assert str(refusal.value).splitlines()[-1].strip() == mended


@pytest.mark.parametrize(
    "name", ["SLURM_JOB_ID", "SLURM_NODEID", "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"]
)
def test_a_variable_that_cannot_be_read_is_named(adapt, name):
    with pytest.raises(RequestError, match=name):
        adapt("train.py", STEP, **{name: "n["})


def heterogeneous(leader, *nodelists):
    names = {f"SLURM_JOB_NODELIST_HET_GROUP_{group}": each for group, each in enumerate(nodelists)}
    return {**names, "SLURM_JOB_ID_HET_GROUP_0": leader, "SLURM_HET_SIZE": str(len(nodelists))}


def test_components_that_share_a_node_are_refused(adapt):
    with pytest.raises(RequestError, match=r"share n09, .* --exclusive"):
        adapt("train.py", BATCH, **heterogeneous("41", "n[08-09]", "n09"))


def test_a_heterogeneous_job_with_missing_variables_is_not_used_in_part(adapt):
    without_ids = heterogeneous("41", "n[08-09]", "n09")
    del without_ids["SLURM_JOB_ID_HET_GROUP_0"]
    with pytest.raises(RequestError, match="share n09"):
        adapt("train.py", BATCH, **without_ids)
    for known in ({}, heterogeneous("41", "n[08-10]")):
        with pytest.raises(RequestError, match=r"has 2 components, but .* unset SLURM_HET_SIZE"):
            adapt("train.py", BATCH | known, SLURM_HET_SIZE="2")


def test_a_job_submitted_from_a_heterogeneous_one_is_not_taken_for_it(adapt):
    assert adapt("train.py", STEP, **heterogeneous("40", "n[09-10]", "n11"))["nnodes"] == (2, 2)


def test_a_corrected_line_tells_of_the_store_that_it_does_not_show(adapt):
    with pytest.raises(RequestError, match="URL in DLAUNCH_STORE") as refusal:
        adapt("--nproc 3 train.py", BATCH, DLAUNCH_STORE="redis://:hunter2@r")
    assert "hunter2" not in str(refusal.value)
