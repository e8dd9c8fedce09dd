"""init_process_group("dlaunch") in real jobs."""

import os
import sys

import pytest

from support import needs
from support.jobs import ROOT, Job, run, write_script

PROGRAM = ROOT / "tests/collectives/programs/torch_backend.py"
PASSED = "all checks passed"

# Rank 1 never comes to the backward pass, so rank 0 waits on the group's thread.
LATE = """
import datetime, sys, threading, time
import dlaunch.torch
import torch, torch.distributed as dist

def lose_patience():
    open(sys.argv[1]).read()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))

dist.init_process_group("dlaunch")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
loss = model(torch.ones(2)).sum()
if dist.get_rank() == 1:
    time.sleep(600)
threading.Thread(target=lose_patience).start()
loss.backward()
"""

ON_GLOO_FIRST = """
import datetime, torch, torch.distributed as dist
import dlaunch.torch

def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except dlaunch.DlaunchError as error:
        print(error)

dist.init_process_group("gloo")
rank = dist.get_rank()
refusal(dist.new_group, [0, 1], backend="dlaunch")
group = dist.new_group(backend="dlaunch")
refusal(dist.all_reduce, torch.ones(2), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM, group)
if rank == 0:
    refusal(dist.new_group, [0, 2], datetime.timedelta(seconds=0.1), "dlaunch")
"""

UNWAITED = """
import time, torch.distributed as dist
import dlaunch.torch

dlaunch.torch.lane.PARTING_SECONDS = 0.2
dist.init_process_group("dlaunch")
if dist.get_rank() == 1:
    time.sleep(600)
dist.barrier(async_op=True)
"""


@pytest.fixture(autouse=True)
def _torch():
    needs.package("torch")


def test_it_agrees_with_gloo_in_forked_ranks():
    job = run("--nproc", 3, "--preload", "dlaunch.torch,torch._dynamo", PROGRAM, "one-host", "fsdp")
    assert job.stdout.count(PASSED) == 3 and "preloaded dlaunch" in job.stderr


def test_it_agrees_with_gloo_across_hosts_under_torchrun(make_cluster):
    cluster = make_cluster(2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"]
    jobs = [
        cluster.launch(
            host,
            f"--node-rank={index}",
            PROGRAM,
            command=torchrun,
            env={"UCX_TLS": "tcp,self", "GLOO_SOCKET_IFNAME": host.interface},
        )
        for index, host in enumerate(cluster.hosts)
    ]
    assert [(job.wait(), PASSED in job.stdout) for job in jobs] == [(0, True)] * 2, [j.output for j in jobs]


def test_a_late_rank_is_named_by_the_stall_watch_and_then_the_timeout_ends_the_job(tmp_path):
    os.mkfifo(cue := tmp_path / "cue")
    with Job("--nproc", 2, "--stall-warn", 1, write_script(tmp_path, LATE), cue) as job:
        job.expect("job.py:13")
        job.expect("waiting in all_reduce")
        cue.write_text("")
        assert job.wait() == 1, job.output
    assert "preloaded dlaunch, torch" in job.stderr
    assert "rank 0 has waited in torch's all_reduce for the group's timeout of 0.5 s" in job.stderr


def test_groups_beside_a_gloo_world_refuse_what_would_hang(tmp_path):
    job = run("--nproc", 3, "--check-collectives", write_script(tmp_path, ON_GLOO_FIRST))
    assert job.stdout.count("the first dlaunch group starts MPI") == 2
    assert job.stdout.count("all_reduce(2 of torch.float32, 'sum')") == 3
    assert "waiting for rank 2" in job.stdout


def test_an_exit_does_not_hang_on_a_call_that_no_peer_makes(tmp_path):
    job = run("--nproc", 2, write_script(tmp_path, UNWAITED), expect=1)
    assert "rank 0 is exiting with an asynchronous collective under way" in job.stderr
