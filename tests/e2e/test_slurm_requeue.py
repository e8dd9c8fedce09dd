"""The time limit, requeueing and preemption, on a real Slurm.

Slurm looks at the clock every 30 s. So the job that runs into its limit starts first, and is examined last.
"""

import re

import pytest

from support import needs
from support.jobs import ROOT, write_script
from support.programs import copy_program, program
from support.signals import once_each, received
from support.slurm import Slurm

EXAMPLES = ROOT / "scripts/examples"
PREEMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=low Nodes=ALL PriorityTier=0 GraceTime=60
"""


@pytest.fixture(scope="module")
def slurm(two_hosts):
    needs.package("torch")
    (two_hosts.folder / "scripts/examples").mkdir(parents=True)
    copy_program(two_hosts.folder, "slurm/pause_ddp_state.py", "scripts/examples/ddp_state.py")
    with Slurm(two_hosts, PREEMPTION) as slurm:
        yield slurm


@pytest.fixture(scope="module", autouse=True)
def overdue(slurm):
    command = f"exec dlaunch --nproc 2 {program('signals/save_slowly_on_term.py')}"
    job = slurm.submit("--nodes=2", "--signal=USR1@115", "--wrap", command)
    job.expect("ready", 4)
    slurm.ask("scontrol", "update", f"JobId={job.id}", "EndTime=now+35")
    return job


def submit(slurm, *options, pauses=0, arguments=()):
    variables = f"--export=ALL,PAUSES={pauses},EXAMPLE={EXAMPLES / 'ddp_state.py'}"
    return slurm.submit(variables, *options, EXAMPLES / "requeue.sbatch", "--steps", 70, *arguments)


def last_commit(slurm, job):
    return max((slurm.cluster.folder / f"state-{job.id}").glob("step-*"))


def weights(slurm, job):
    from safetensors.numpy import load_file

    files = last_commit(slurm, job).glob("shared-*.safetensors")
    return {name: array.tobytes() for path in files for name, array in load_file(path).items()}


@pytest.mark.timeout(300)
def test_the_example_outlasts_the_time_limit_a_requeue_and_a_preemption(slurm):
    needs.package("safetensors")
    job = submit(slurm, "--partition=low", pauses=3)

    job.expect("paused after 20;", 4)
    slurm.ask("scontrol", "update", f"JobId={job.id}", "EndTime=now+140")  # due for its warning
    undisturbed = submit(slurm, "--overcommit")  # meanwhile, on the CPU that is left
    assert undisturbed.wait() == 0, undisturbed.output
    job.resume(1)

    job.expect("paused after 40;", 4)
    slurm.ask("scontrol", "requeue", job.id)
    job.resume(2)

    job.expect("paused after 60;", 4)
    urgent = slurm.submit("--nodes=2", "--ntasks-per-node=3", "--wrap", "true")
    job.resume(3)

    assert (urgent.wait(), job.wait()) == (0, 0), job.output
    assert sorted(set(re.findall(r"resuming after step (\d+)", job.output))) == ["20", "40", "60"]
    assert [each.field("Restarts") for each in (undisturbed, job)] == ["0", "3"]
    assert "model/0.weight" in weights(slurm, job) and weights(slurm, job) == weights(slurm, undisturbed)


def test_the_example_is_not_requeued_when_it_fails(slurm):
    job = submit(slurm, arguments=["--fail-at", 3])
    assert job.wait() == 1 and "bad batch" in job.output
    assert (job.field("JobState"), job.field("Restarts")) == ("FAILED", "0")


def test_the_example_is_saved_but_not_requeued_when_it_is_cancelled(slurm):
    """On one node, where the ranks are the script's own descendants. It has just been warned."""
    job = submit(slurm, "--nodes=1", pauses=1)
    job.expect("paused after 20;", 2)
    slurm.ask("scancel", "--batch", "--signal=USR1", job.id)
    slurm.ask("scancel", job.id)
    job.wait()
    assert job.field("JobState") == "CANCELLED", job.output
    assert last_commit(slurm, job).name.startswith("step-00000020-")


def test_the_example_is_not_requeued_without_a_new_and_whole_commit(make_cluster, tmp_path):
    """Each node also writes its neighbour's part, so it takes two of three to lose one."""
    source = """
        import os, signal, dlaunch
        for step in dlaunch.State({}, every=1).steps(9):
            if step == int(os.environ["PAUSE_AT"]):
                print("paused")
                signal.pause()
    """
    (tmp_path / "scripts/examples").mkdir(parents=True)
    write_script(tmp_path, source, "scripts/examples/ddp_state.py")
    with Slurm(cluster := make_cluster(3)) as slurm:
        shape = "--nodes=3", "--ntasks-per-node=1", EXAMPLES / "requeue.sbatch"
        jobs = [slurm.submit(f"--export=ALL,PAUSE_AT={step}", *shape) for step in (0, 3)]
        for job in jobs:
            job.expect("paused", 3)
        for host in cluster.hosts[1:]:
            host.sh("mount --bind -o ro {0} {0}".format(f"state-{jobs[1].id}"))
        slurm.ask("scancel", "--batch", "--signal=USR1", *(job.id for job in jobs))
        for job in jobs:
            job.expect("not requeued")
            assert (job.wait(), job.field("Restarts")) == (125, "0"), job.output
        assert "node2 cannot write the state" in jobs[1].output


def test_the_warning_signal_and_the_time_limit_reach_each_rank_once(overdue):
    overdue.wait()
    assert overdue.field("JobState") == "TIMEOUT"
    assert received(overdue.output) == once_each(4, "USR1"), overdue.output
    assert overdue.output.count("saved") == 3
