"""Warnings of arguments and NCCL settings that differ between nodes."""

import shlex

import pytest

from dlaunch.launcher.agent.comparison import options_to_compare
from dlaunch.launcher.rendezvous import differences
from dlaunch.launcher.rendezvous.messages import Node
from support.jobs import Job, write_script


def node(number, line):
    """Variables first, as in a shell."""
    variables, _, arguments = line.rpartition("train.py")
    env = dict(word.split("=", 1) for word in variables.split())
    options = options_to_compare(shlex.split(arguments), env, "the-jobs-token")
    return Node(f"id{number}", f"n{number}.lab", 1, address=f"10.0.0.{number + 5}", options=options)


def warnings(*lines):
    found = differences.warnings([node(number, line) for number, line in enumerate(lines)])
    return [text.removeprefix("warning: ").replace(".lab", "") for text in found]


@pytest.mark.parametrize(
    ("first", "second", "name", "values"),
    [
        ("--lr 0.0 --epochs 3", "--epochs 3 --lr=0.1", "--lr", "0.0 on n0; 0.1 on n1"),
        ("--amp", "", "--amp", "given on n0; unset on n1"),
        ("--amp 0", "--amp 1", "--amp", "0 on n0; 1 on n1"),
        ("--lora-rank 8", "--lora-rank 16", "--lora-rank", "8 on n0; 16 on n1"),
        ("--max-tokens -1", "--max-tokens 9", "--max-tokens", "-1 on n0; 9 on n1"),
        ("optim.lr=1 x=2", "optim.lr=3 x=2", "optim.lr", "1 on n0; 3 on n1"),
        ("--rank 0 a.yaml", "--rank 1 b.yaml", differences.POSITIONAL, "a.yaml on n0; b.yaml on n1"),
        ("NCCL_ALGO=Ring train.py", "NCCL_ALGO=Tree train.py", "NCCL_ALGO", "Ring on n0; Tree on n1"),
        ("NCCL_IB_DISABLE=1 train.py", "", "NCCL_IB_DISABLE", "1 on n0; unset on n1"),
    ],
)
def test_a_difference_is_named_once(first, second, name, values):
    assert warnings(first, second) == [f"{name} differs between nodes: {values}"]


@pytest.mark.parametrize(
    "line",
    [
        "--node_rank {n} --machine-rank={n} --rank {n} trainer.node_rank={n}",
        "{n} --master n0.lab",
        "--iface eth{other} --out runs/1/n{n} --data shard-{n}.bin --listen 10.0.0.{other}:80",
        "NCCL_SOCKET_IFNAME=eth{other} NCCL_IB_HCA=mlx{other} NCCL_DEBUG_FILE={other} A={other} train.py",
        "--api-key secret{other}",
    ],
)
def test_what_rightly_differs_is_no_warning(line):
    assert warnings(*(line.format(n=n, other=n + 5) for n in range(2))) == []


@pytest.mark.parametrize(
    "line",
    [
        "--password hunter2",
        "--hf_token=hunter2",
        "--apiKey -hunter2",
        "wandb.key=hunter2",
        "--db pg://me:hunter2@db",
        "--db me:hunter2@db",
        "--url https://host/data?sig=hunter2",
        """--config '{"client_secret": "hunter2"}'""",
        "-c 'python t.py --token hunter2'",
        "--opts AUTH.PASSWORD hunter2",
        "--hub hf_aB3hunter2x9QmZ7kLp0",
        "HF_TOKEN=hunter2 train.py -t hunter2",
        "NCCL_PLUGIN_TOKEN=hunter2 train.py",
        "--hub aB3hunter2x9QmZ7kLp0==",
        "--join the-jobs-token",
    ],
)
def test_a_secret_never_leaves_its_node(line):
    options = str(node(0, line).options)
    assert options != "{}" and "hunter2" not in options and "the-jobs-token" not in options


def test_many_and_long_arguments_stay_small_and_are_still_compared():
    common = " ".join(f"--o{number} {'x/' * 1000}" for number in range(200))
    assert len(str(node(0, common).options)) < 20_000
    assert len(warnings(f"{common} --last 2", f"{common} --last 3")) == 1
    assert len(warnings(common, common.replace("x/", "y/"))) == 6


@pytest.mark.slow
def test_real_nodes_warn_once_in_all_attempts(tmp_path, closed_port):
    script = write_script(tmp_path, "import os; exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')")
    options = ("--nnodes", 2, "--nproc", 1, "--max-restarts", 1, "--store", f"127.0.0.1:{closed_port}", "-vv")
    with (
        Job(*options, script, "--lr", 1, "--token", "hunter2", env={"NCCL_PROTO": "LL"}) as first,
        Job(*options, "--env", "NCCL_PROTO=Simple", script, "--lr", 2, "--token", "hunter3") as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    for job in (first, second):
        said = [line.split()[2] for line in job.stderr.splitlines() if line.startswith("dlaunch: warning:")]
        assert said == ["--lr", "NCCL_PROTO"]
        assert "hunter" not in job.output
