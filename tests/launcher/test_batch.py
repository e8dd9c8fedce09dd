"""What dlaunch makes of the variables of PBS, LSF and Grid Engine. tests/e2e/test_batch_jobs.py runs jobs."""

import shlex

import pytest

from dlaunch.launcher import schedulers
from dlaunch.launcher.cli import run, run_command
from dlaunch.launcher.config.hostfile import listed_hosts
from dlaunch.launcher.errors import RequestError

FILES = {
    "nodes": "a\na\nb\nb\nb\n",
    "chunks": "a\nb\n",
    "one": "localhost\nlocalhost\n",
    "queues": "a 2 main.q@a UNDEFINED\nb 1 main.q@b UNDEFINED\nb 2 more.q@b UNDEFINED\n",
}
PBS = {"PBS_NODEFILE": "nodes", "PBS_TASKNUM": "1"}


@pytest.fixture
def resolve(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(run, "run", lambda request, report: schedulers.resolve(request))

    def resolve(line, env):
        words = [*shlex.split(line), "x.py"]
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            return run_command(words).main(words, standalone_mode=False)

    return resolve


def placement(request):
    if not request.lists_hosts:
        return f"here:{request.nproc}"
    return " ".join(f"{host.name}:{host.slots or request.nproc}" for host in listed_hosts(request))


@pytest.mark.parametrize(
    "env",
    [
        PBS,
        {"LSB_MCPU_HOSTS": "a 2 b 3 ", "LSB_DJOB_HOSTFILE": "out of reach"},
        {"LSB_DJOB_HOSTFILE": "nodes"},
        {"LSB_HOSTS": "a a b b b"},
        {"PE_HOSTFILE": "queues"},
    ],
)
def test_each_scheduler_gives_its_hosts_and_slots(resolve, env):
    assert placement(resolve("", env)) == "a:2 b:3"


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("", {"PBS_NODEFILE": "chunks"}, "a:None b:None"),
        ("", {"PBS_NODEFILE": "one"}, "here:2"),
        ("--nproc 1", PBS, "a:1 b:1"),
        ("--nproc 4 --hostfile nodes", PBS, "a:4 b:4"),
        ("--store redis://r", PBS, "a:2 b:3"),
        ("--nnodes 2", {"LSB_HOSTS": "a b c"}, "a:None b:None"),
        ("--nnodes 2 --nproc_per_node 4", PBS, "a:4 b:4"),
        ("--nnodes 2 --rdzv_backend c10d", PBS, "a:1 b:1"),
        ("--nnodes 2 --gpus 0,1", PBS, "a:2 b:2"),
        ("-n 4", PBS, "a:2 b:2"),
        ("-n 2", PBS, "here:2"),
        ("-n 8 -ppn 4", {"PBS_NODEFILE": "chunks"}, "a:4 b:4"),
        ("-N 1", PBS, "a:1 b:1"),
        ("--hosts c", PBS, "c:None"),
        # The user starts the nodes, or wants only this one.
        ("--nnodes 1", {"PBS_NODEFILE": "out of reach"}, "here:None"),
        ("--standalone", PBS, "here:1"),
        ("--nproc_per_node 4", PBS, "here:4"),
        ("--nnodes 2 --store tcp://a:1", PBS, "here:None"),
        ("--nnodes 2 --rdzv_backend c10d --rdzv_endpoint a", PBS, "here:1"),
        ("--nnodes 2 --node_rank 1 --master_port 7", PBS, "here:1"),
        ("", {**PBS, "PBS_TASKNUM": "10000001"}, "here:None"),
        ("", {**PBS, "PMI_RANK": "0"}, "here:None"),
        ("", {"LSB_HOSTS": "a b", "LSF_PM_TASKID": "1"}, "here:None"),
        ("-n 3", {**PBS, "DLAUNCH_ATTEMPT_NODE": "n"}, "here:3"),
        ("", {**PBS, "SLURM_JOB_ID": "1"}, "here:None"),
    ],
)
def test_the_allocation_fills_in_only_what_the_user_left_open(resolve, line, env, expected):
    assert placement(resolve(line, env)) == expected


def test_the_schedulers_own_shell_reaches_its_hosts_unless_ssh_is_asked_for(resolve, tmp_path):
    (tmp_path / "blaunch").touch(0o755)
    lsf = {"LSB_HOSTS": "a b", "LSF_BINDIR": str(tmp_path)}
    for line in ("", "-n 2", "--hosts b"):
        assert resolve(line, lsf).remote_shell == (f"{tmp_path}/blaunch",)
    assert not resolve("--hosts b,c", lsf).remote_shell
    assert not resolve("", {**lsf, "DLAUNCH_SSH": "ssh"}).remote_shell


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        ("", {"PBS_NODEFILE": "absent"}, "PBS_NODEFILE.*No such file.*--nnodes 1"),
        ("", {"LSB_MCPU_HOSTS": "a 2 b"}, "LSB_MCPU_HOSTS"),
        ("--nnodes 3", PBS, "this PBS job has 2 hosts"),
    ],
)
def test_an_allocation_that_cannot_serve_is_named(resolve, line, env, words):
    with pytest.raises(RequestError, match=words):
        resolve(line, env)
