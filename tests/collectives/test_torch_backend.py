"""init_process_group("dlaunch") in real jobs."""

import os
import sys

import pytest

from support import needs
from support.jobs import ROOT, Job, eventually, run

PROGRAMS = ROOT / "tests/collectives/programs"
PROGRAM = PROGRAMS / "torch_backend.py"
PASSED = "all checks passed"


@pytest.fixture(autouse=True)
def _torch():
    needs.package("torch")


def test_it_agrees_with_gloo_in_forked_ranks():
    job = run("--nproc", 3, "--preload", "dlaunch.torch,torch._dynamo", PROGRAM, "fsdp")
    assert job.stdout.count(PASSED) == 3 and "preloaded dlaunch" in job.stderr


def under_torchrun(cluster, *program):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"]
    return [
        cluster.launch(
            host,
            f"--node-rank={index}",
            *program,
            command=torchrun,
            env={"UCX_TLS": "tcp,self", "GLOO_SOCKET_IFNAME": host.interface},
        )
        for index, host in enumerate(cluster.hosts)
    ]


def test_it_agrees_with_gloo_across_hosts_under_torchrun(make_cluster):
    jobs = under_torchrun(make_cluster(2), PROGRAM)
    # After one node's failure the other may wait in silence, for its peer or in torchrun's exit barrier.
    eventually(lambda: any(job.process.poll() is not None for job in jobs), 180, "either node's end")
    for job in sorted(jobs, key=lambda job: job.returncode is None):
        assert job.wait() == 0 and PASSED in job.stdout, job.output


@pytest.mark.parametrize("way", ["exits", "killed"])
def test_under_torchrun_no_rank_waits_for_one_that_has_ended_on_another_host(make_cluster, way):
    left, _ = under_torchrun(make_cluster(2), PROGRAMS / "torch_departures.py", way)
    assert left.wait() == 1 and PASSED in left.stdout and "exitcode: 3" in left.stderr, left.output


def test_a_late_rank_is_named_by_the_stall_watch_and_then_the_timeout_ends_the_job(tmp_path):
    os.mkfifo(cue := tmp_path / "cue")
    with Job("--nproc", 2, "--stall-warn", 1, PROGRAMS / "torch_late_rank.py", cue) as job:
        job.expect("torch_late_rank.py:25")
        job.expect("waiting in the gradient all-reduce")
        cue.write_text("")
        assert job.wait() == 1, job.output
    assert "preloaded dlaunch, torch" in job.stderr
    assert "all_reduce timed out after 0.5 s" in job.stderr and "the others waited for rank 1" in job.stderr


def test_another_devices_back_end_gets_its_calls_and_no_method_is_overlooked():
    assert run("--nproc", 2, PROGRAMS / "torch_devices.py").stdout.count(PASSED) == 2


def test_groups_beside_a_gloo_world_refuse_what_would_hang():
    job = run("--nproc", 3, "--check-collectives", PROGRAMS / "torch_beside_gloo.py")
    assert job.stdout.count("the first dlaunch group starts MPI") == 2
    assert job.stdout.count("all_reduce(2 of torch.float32, 'sum')") == 3
    assert job.stdout.count("in shape (2, 3)") == job.stdout.count("in shape (3, 2)") == 3
    assert "waiting for rank 2" in job.stdout and job.stdout.count("gloo: the ranks disagree") == 3


@pytest.mark.parametrize(("unified", "way"), [("1", "store"), ("0", "endpoint")])
def test_a_group_that_timed_out_forms_at_the_next_try_by_either_bootstrap(unified, way):
    job = run("--nproc", 2, PROGRAMS / "torch_retry.py", env={"FLAGS_dynamic_static_unified_comm": unified})
    assert job.stdout.count(f"sum 2.0 by {way}") == 2


def test_an_exit_does_not_hang_on_a_call_that_no_peer_makes():
    job = run("--nproc", 2, PROGRAMS / "torch_unwaited.py", expect=1)
    assert "rank 0 is exiting with an asynchronous collective under way" in job.stderr
