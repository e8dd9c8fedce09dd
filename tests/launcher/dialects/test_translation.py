"""Translation alone: words and variables in, a launch request out."""

import json
import os
import shlex
import subprocess
import sys
import tempfile

import click
import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.cli import run, run_command
from dlaunch.launcher.config.request import LaunchRequest
from support import needs


def launcher_of(request):
    """Whose conventions the request has taken on."""
    layout = request.output.log_path.rpartition("/")[2]
    return {
        ("rank-${rank}.log", False, None): "",
        ("workerlog.${local_rank}", False, None): "paddle",
        ("${stream}.log", True, 1): "torchrun",
    }[layout, request.error_files, request.omp_threads]


@pytest.fixture
def translate(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(run, "run", lambda request, report: request)

    def translate(line, **env):
        words = shlex.split(line)
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            request = run_command(words).main(words, standalone_mode=False)
        assert codec.loads(LaunchRequest, codec.dumps(request)) == request  # as it travels over ssh
        settings = {**vars(request), **vars(request.output)}
        return {**settings, "launcher": launcher_of(request), "notes": capsys.readouterr().err}

    return translate


PEERS = """
import argparse, json
from torch.distributed.run import get_args_parser
from paddle.distributed.launch.context import args_envs

def describe(parser):
    return [
        [action.option_strings, action.dest, action.nargs != 0, type(action).__name__.endswith("env")]
        for action in parser._actions if action.option_strings and action.dest != "help"
    ]

argparse.ArgumentParser.parse_known_args = lambda parser: parser
print(json.dumps({"torchrun": describe(get_args_parser()), "paddle": describe(args_envs.parse_args())}))
"""
SAMPLES = {
    "nnodes": "3",
    "nproc_per_node": "3",
    "rdzv_backend": "etcd",
    "rdzv_endpoint": "a:7",
    "rdzv_id": "j",
    "rdzv_conf": "join_timeout=7",
    "master_addr": "a",
    "master": "a:7",
    "ips": "a,b",
    "run_mode": "rpc",
    "servers": "a:3",
    "trainers": "a:4",
    "server_num": "2",
    "trainer_num": "2",
}


@pytest.fixture(scope="module")
def peers():
    """The flags of the real parsers, which take seconds to import."""
    needs.package("torch")
    needs.package("paddle")
    done = subprocess.run([sys.executable, "-c", PEERS], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def effect(translate, base, word, line, **env):
    """What changes beside `base`; it is an error if nothing does and nothing is said of `word`."""
    try:
        result = translate(f"{base} {line} x.py", **env)
    except click.UsageError as error:
        assert word in error.message and "is not supported: " in error.message
        return "refused"
    before = translate(f"{base} x.py")
    wording = ("notes", "address_option")  # they quote the flag as it was spelled
    changed = {key: value for key, value in result.items() if value != before[key] and key not in wording}
    assert result["command"] == ("x.py",)
    assert changed or f"{word} is not " in result["notes"], f"{word} was silently ignored"
    return changed


def test_every_flag_and_variable_of_torchrun_is_honoured_or_reported(translate, peers):
    assert len(peers["torchrun"]) >= 30
    for spellings, name, takes_value, has_variable in peers["torchrun"]:
        base = "--role r" if name == "nproc_per_node" else "--nproc-per-node 2"
        base += "" if name in ("nnodes", "standalone", "log_dir") else " --nnodes 2 --log-dir d"
        if name == "standalone":
            base += " --master-addr a"
        value = SAMPLES.get(name, "1")
        lines = [(word, f"{word} {value}" if takes_value else word) for word in spellings]
        lines += [(word, f"{word}={value}") for word in spellings if takes_value and word.startswith("--")]
        effects = [effect(translate, base, word, line) for word, line in lines]
        if has_variable:
            variable = f"PET_{name.upper()}"
            effects.append(effect(translate, base, variable, "", **{variable: value}))
        assert all(other == effects[0] for other in effects), name


def test_every_flag_of_paddles_launcher_is_honoured_or_reported(translate, peers):
    assert len(peers["paddle"]) >= 25
    for spellings, name, _, _ in peers["paddle"]:
        base = "--run_mode collective" + {"rank": "", "nnodes": " --store b:1", "ips": " --rank 0"}.get(
            name, " --ips a,b,c --rank 0"
        )
        if name in ("server_num", "trainer_num"):
            base = "--run_mode ps"
        elif name in ("servers", "trainers"):
            base = "--servers a:1 --trainers a:2"
        for word in spellings:
            effect(translate, base, word, f"{word}={SAMPLES.get(name, '1')}")


STATIC = "--nnodes 2 --master-addr a"
C10D = "--nnodes 1:4 --rdzv-backend c10d"
MEANINGS = [
    # What brings on torchrun's conventions
    ("--nnodes 1 --node-rank 0 --max-restarts 1 --log-dir d -m", {"launcher": "", "nproc": None}),
    ("--log_dir d --max_restarts 2 --no_python", {"launcher": "", "max_restarts": 2, "no_python": True}),
    ("--standalone", {"launcher": "torchrun", "nproc": 1, "nnodes": (1, 1), "store": None, "notes": ""}),
    ("--nproc_per_node=4 -vm", {"launcher": "torchrun", "nproc": 4, "verbose": True, "module": True}),
    ("--standalone --nnode 1 --nproc 8", {"nproc": 8, "nnodes": (1, 1)}),
    ("--nproc-per 2 --nproc-per-node 3", {"nproc": 3}),
    ("--nproc gpu", {"launcher": "torchrun", "nproc": None, "device": "gpu", "rank_per_cpu": False}),
    ("--nproc gpu --nproc 2", {"nproc": 2}),
    ("--nproc-per-node auto", {"nproc": None, "device": "auto", "rank_per_cpu": True}),
    ("--nproc-per-node cpu", {"device": "cpu", "rank_per_cpu": True}),
    # Meeting
    ("--master-port 29501", {"master_port": 29501, "store": None, "no_auth": False, "notes": ""}),
    (STATIC, {"store": "tcp://a:29501", "master_port": 29500, "master_address": "a", "open_store": True}),
    ("--nnodes 2 --master_addr ::1 --master_port 7", {"store": "tcp://[::1]:8", "master_address": "::1"}),
    ("--nnodes 2 --nproc_per_node 1", {"store": "tcp://127.0.0.1:29501"}),
    ("--nnodes 2 --rdzv-endpoint a:7", {"store": "tcp://a:8", "master_port": 7}),
    (f"{STATIC} --token-file t", {"no_auth": False, "open_store": False, "notes": ""}),
    (f"{STATIC} --no-auth", {"no_auth": True, "open_store": False, "notes": ""}),
    ("--nnodes 2 --master-port 7 --store b:1", {"store": "b:1", "master_port": 7, "no_auth": False}),
    ("--hosts a,b --nproc_per_node 2", {"store": None, "nnodes": None, "no_auth": False}),
    (f"{C10D} --rdzv-endpoint a --node-rank 0", {"store": "tcp://a:29400", "node_rank": None}),
    (f"{C10D} --rdzv-endpoint a:7 --master-port 7", {"store": "tcp://a:8", "master_port": 7}),
    ("--rdzv-backend c10d --rdzv-endpoint localhost:0", {"store": None, "master_port": 0, "notes": ""}),
    ("--rdzv-id a/b", {"job_id": "a_b-07f4401c"}),
    ("--rdzv-conf timeout=5,join_timeout=9,keep_alive_interval=2", {"join_timeout": 9, "node_timeout": 6}),
    # Output
    ("-r3 -t 0:1,1:2", {"hidden": {"": 3}, "prefixed": {"0": 1, "1": 2}}),
    ("--tee 3 --log-dir /dev/null", {"log_dir": None}),
    ("-t 1 --duplicate-stdout-filters a,,b,c", {"stdout_excerpts": ("a,b", "c")}),
    # Paddle
    ("--gpus 2,3", {"launcher": "paddle", "nproc": 2, "devices": (2, 3), "device_kind": "gpu"}),
    ("--nproc_per_node 2 --job_id j --max_restart 1", {"launcher": "paddle", "job_id": "j", "nproc": 2}),
    ("--master a:7 --nnodes 2 --rank -1", {"store": "tcp://a:7", "node_rank": None, "open_store": True}),
    ("--ips a,b --host b", {"store": "tcp://a:6070", "nnodes": (2, 2), "node_rank": 1}),
    # mpiexec
    ("-n 4", {"launcher": "", "nproc": 4}),
    ("-n4 --standalone", {"nproc": 4}),
    ("-np 8 --hosts a,b", {"nproc": 4}),
    ("-n 8 --hosts a:6,b:2", {"nproc": None, "hosts": "a slots=6,b slots=2"}),
    ("-n 8 --nnodes 4", {"nproc": 2}),
]


@pytest.mark.parametrize(("line", "expected"), MEANINGS, ids=[line for line, _ in MEANINGS])
def test_a_line_means_what_its_launcher_meant(translate, line, expected):
    result = translate(f"{line} x.py --standalone -n 3 --gpus=")
    assert {key: result[key] for key in expected} == expected
    assert result["command"] == ("x.py", "--standalone", "-n", "3", "--gpus=")


def test_what_is_typed_outranks_our_variables_which_outrank_torchruns(translate):
    pod = {"PET_NPROC_PER_NODE": "2", "PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "a"}
    assert translate("x.py", **pod)["nproc"] == 2
    assert translate("x.py", **pod, DLAUNCH_NPROC="3")["nproc"] == 3
    assert translate("--nproc_per_node 4 x.py", **pod, DLAUNCH_NPROC="3")["nproc"] == 4
    assert translate("--store b:1 x.py", **pod)["store"] == "b:1"
    moved = translate(f"{STATIC} x.py", DLAUNCH_STORE="redis://:password@b")
    assert moved["store"].startswith("redis") and "--master-addr is not needed" in moved["notes"]
    assert not translate("x.py", **pod, DLAUNCH_TOKEN="secret")["no_auth"]
    for line, env in (("--standalone", {}), ("-n 2", {}), ("", {"DLAUNCH_ATTEMPT_NODE": "n"})):
        alone = translate(f"{line} x.py", **pod, **env)
        assert (alone["store"], alone["node_rank"]) == (None, None)
    assert translate("x.py", PET_STANDALONE="0", PET_NAME="Rex", PET_ROLE="")["launcher"] == ""


@pytest.mark.parametrize(
    ("line", "trainers", "servers"),
    [
        ("--run_mode ps", 1, 1),
        ("--worker_num 3 --server_num 2", 3, 2),
        ("--trainer_num 2 --servers= --heter_workers= --coordinators=", 2, 1),
        ("--servers a:1 --workers a:2,a:3", 2, 1),
    ],
)
def test_a_parameter_server_line_is_two_roles(translate, line, trainers, servers):
    roles = translate(f"{line} x.py --lr 1")["roles"]
    expected = [("trainer", trainers, False), ("server", servers, True)]
    assert [(role.name, role.nproc, role.service) for role in roles] == expected
    assert {role.command for role in roles} == {("x.py", "--lr", "1")}


def test_paddles_variable_for_gloo_is_beneath_its_flag(translate):
    for line, value in {"": 2, "--env PADDLE_WITH_GLOO=0": 0, "--with_gloo 1": 1}.items():
        roles = translate(f"--run_mode ps {line} x.py", PADDLE_WITH_GLOO="2")["roles"]
        assert all(f"PADDLE_WITH_GLOO={value}" in role.env for role in roles)


def test_redirected_output_gets_a_folder_that_is_named(translate):
    result = translate("-r 3 x.py")
    assert os.path.isdir(result["log_dir"]) and result["log_dir"] in result["notes"]


MISTAKES = {
    "--nproc 2 --nproc-per-node 3": "--nproc-per-node 3 contradicts --nproc",
    "-n 2 --nproc_per_node 3": "-n 2 contradicts --nproc_per_node 3",
    "--nproc-per-node gpu --device cpu": "contradicts --device",
    "--nproc-per-node many": "auto, cpu, gpu or xpu",
    "--nproc-per-node": "expected|requires an argument",
    "--nproc-per-nodes 2": "Did you mean --nproc-per-node?",
    "--rdzv 2": "could be any of --rdzv-backend",
    "--standalone --nnodes 2": "for a job of one node",
    "--standalone --gpus 0": "keep to one of the two",
    "--master-port 70000": "from 0 to 65535",
    f"{STATIC} --master-port 65535": "the next one",
    "--master-addr a:1": "goes in --master-port",
    f"{C10D} --rdzv-endpoint a:0": "other than 0",
    "--rdzv-conf timeout": "KEY=VALUE",
    "--tee 4": "3 .both.",
    "--local-ranks-filter a": "local ranks",
    "--gpus 0,0": "each device once",
    "--gpus 0 --nproc_per_node 2": "too few devices",
    "--gpus 0 --device cpu": "contradicts --device cpu",
    "--master etcd://a:1": "--store redis",
    "--ips a,b --host c": "add --rank",
    "--ips a,b --nnodes 3": "contradicts --nnodes",
    "--server_num 1 --heter_worker_num 1": "without heterogeneous workers",
    "--run_mode ps-heter": "without heterogeneous workers",
    "--run_mode collective --server_num 1": "contradicts --run_mode collective",
    "--trainer_num 2 --worker_num 3": "contradicts --worker_num 3",
    "--server_num 0": "from 1 to 1024",
    "--server_num 1 --nproc_per_node 2": "give --server_num and --trainer_num",
    "--servers a:1": "give both, or neither",
    "--servers a --trainers a:2": "HOST:PORT",
    "--servers a:1 --trainers a:1": "a:1 is listed twice",
    "--servers a:1 --trainers a:2,b:2,a:3": "side by side",
    "-n 3 --nnodes 2": "evenly",
    "-n 5 --hosts a:2,b:2": "4 slots",
    "-n 0": "from 1 up",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named(translate, line):
    with pytest.raises(click.UsageError, match=MISTAKES[line]):
        translate(f"{line} x.py")
