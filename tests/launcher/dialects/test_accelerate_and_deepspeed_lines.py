"""What the lines of accelerate launch and deepspeed are translated into."""

import json
import os
import shlex
import subprocess
import sys

import click
import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.cli import options, run, run_command
from dlaunch.launcher.cli.dialects import accelerate, deepspeed, own_options, reading, torchrun
from dlaunch.launcher.config.request import LaunchRequest
from support import needs

FILES = {
    "hosts": "a slots=4\n# spare\nb slots=4\nc slots=2\n",
    "two.yaml": "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 8\nmachine_rank: 1\n"
    "main_process_ip: a\nmain_process_port: 7\ndowncast_bf16: 'no'\nsame_network: true\ntpu_env: []\n",
    "one.json": '{"distributed_type": "MULTI_GPU", "num_processes": 8, "gpu_ids": "all"}',
    "open.yaml": "distributed_type: MULTI_GPU\n",
    "cpu.yaml": "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_machines: 2\nnum_processes: 4\n"
    "mpirun_config: {mpirun_hostfile: hosts}\n",
    "pdsh.yaml": "distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 4\n"
    "deepspeed_config: {deepspeed_hostfile: hosts, deepspeed_multinode_launcher: pdsh, zero_stage: 2}\n",
    "stale.yaml": "distributed_type: FSDP\nnum_processes: 2\nenable_cpu_affinity: true\ntpu_name: t\n"
    "fsdp_config: {fsdp_backward_prefetch_policy: BACKWARD_PRE, fsdp_version: 2}\n",
    "tpu.yaml": "distributed_type: XLA\nnum_processes: 8\n",
    "unknown.yaml": "distributed_type: FSDP\nnum_proceses: 2\n",
    "broken.yaml": "distributed_type: [\n",
    "empty.yaml": "",
    "ds.py": "import deepspeed\n",
}


@pytest.fixture
def translate(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(run, "run", lambda request, report: request)
    monkeypatch.setattr(deepspeed, "_DEFAULT_HOSTFILE", "default-hostfile")
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def translate(line, script="x.py"):
        words = [*shlex.split(line), script]
        request = run_command(words).main(words, standalone_mode=False)
        assert codec.loads(LaunchRequest, codec.dumps(request)) == request  # as it travels over ssh
        assert request.command == (script,)
        env = dict(pair.split("=", 1) for pair in request.env)
        env["hosts"] = request.hosts and request.hosts.replace(" slots=", ":")
        return {**vars(request), **vars(request.output), **env, "notes": capsys.readouterr().err}

    return translate


def check(result, expected):
    """Notes need only contain what is expected, unless that is none."""
    notes = expected.get("notes")
    assert notes is None or (notes in result["notes"] if notes else not result["notes"]), result["notes"]
    assert {key: result.get(key) for key in expected} | {"notes": notes} == expected | {"notes": notes}


# The real tools, imported once. Each request is answered by the real helper, in a fork.
PEERS = """
import argparse, io, json, os, sys
output = os.dup(1)
os.dup2(2, 1)
from accelerate.commands.launch import launch_command_parser
from dlaunch.launcher.child import accelerate_launch
from torch.distributed import launch

def describe(parser):
    return [[each.option_strings, each.nargs != 0] for each in parser._actions if each.dest != "help"]

if os.fork() == 0:
    from deepspeed.launcher import runner
    argparse.ArgumentParser.parse_args = lambda parser, args: parser
    parsers = launch_command_parser(), runner.parse_args(), launch.parse_args([])
    os.write(output, json.dumps(list(map(describe, parsers))).encode() + b"\\n")
    os._exit(0)
os.wait()
for line in sys.stdin:
    if os.fork() == 0:
        folder, flags = json.loads(line)
        os.chdir(folder)
        os.dup2(output, 1)
        sys.stdin = io.StringIO(flags)
        accelerate_launch.main([])
    os.wait()
    os.write(output, b"\\n")
"""


@pytest.fixture(scope="module")
def peers():
    needs.package("accelerate")
    needs.package("deepspeed")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PEERS], **pipes) as process:
        parsers = dict(
            zip(("accelerate", "deepspeed", "torch"), json.loads(process.stdout.readline()), strict=True)
        )
        yield parsers, process


@pytest.fixture
def quick_accelerate(peers, monkeypatch):
    def ask(command, input, **_):
        process = peers[1]
        process.stdin.write(json.dumps([os.getcwd(), input.decode()]).encode() + b"\n")
        process.stdin.flush()
        return subprocess.CompletedProcess(command, 0, process.stdout.readline(), b"")

    monkeypatch.setattr(subprocess, "run", ask)


@pytest.mark.parametrize(
    ("tool", "dialect"),
    [("accelerate", accelerate.DIALECT), ("deepspeed", deepspeed.DIALECT), ("torch", torchrun.DIALECT)],
)
def test_our_flags_are_those_of_the_installed_tool(peers, tool, dialect):
    theirs = {word: takes_value for spellings, takes_value in peers[0][tool] for word in spellings}
    ours = {word: flag.takes_value for flag in dialect.flags for word in flag.spellings}
    shared = [flag for flag in torchrun.DIALECT.flags if flag.name in dialect.shares]
    known = {word: flag.takes_value for flag in shared for word in flag.spellings}
    assert theirs.items() <= {**own_options(options.run_options()), **known, **ours}.items()
    # Python 3.10 has an earlier Accelerate.
    assert ours.keys() <= theirs.keys() or sys.version_info < (3, 11)


def test_a_spelling_takes_as_many_words_under_every_launcher():
    shapes = {
        (word, flag.takes_value, flag.takes_pair)
        for dialect in reading.DIALECTS
        for flag in dialect.flags
        for word in flag.spellings
    }
    assert len(shapes) == len({shape[0] for shape in shapes})


def test_every_flag_of_deepspeed_is_honoured_or_reported(translate, peers):
    samples = {"--hostfile": "hosts", "-H": "hosts", "--autotuning": "run"}
    samples |= dict.fromkeys(("-i", "--include"), "localhost:1") | {"-e": "a", "--exclude": "a"}
    for spellings, takes_value in peers[0]["deepspeed"]:
        for base in ("--save_pid", "--save_pid -H hosts") if spellings else ():
            if spellings[-1] in ("--save_pid", "--hostfile") and base != "--save_pid":
                continue
            for word in spellings:
                base = base.replace("--save_pid", "--no_ssh_check") if word == "--save_pid" else base
                line = f"{base} {word} {samples.get(word, 2) if takes_value else ''}"
                try:
                    result = translate(line)
                except click.UsageError as error:
                    assert word in error.message
                else:
                    changed = {**result, "notes": ""} != {**translate(base), "notes": ""}
                    assert changed or f"{word} is not " in result["notes"], f"{line} dropped {word}"


def test_every_flag_of_accelerate_is_honoured_or_reported(translate, quick_accelerate):
    """Those that choose a launcher or place the ranks are in ACCELERATE below."""
    values = {"mixed_precision": "fp16", "dynamo_backend": "eager", "dynamo_mode": "max-autotune"}
    values |= {"fp8_backend": "te", "fp8_format": "E4M3", "fp8_amax_compute_algo": "max"}
    values |= {"parallelism_config_cp_backend": "torch", "parallelism_config_sp_backend": "deepspeed"}
    values |= dict.fromkeys(("fp8_override_linear_precision", "fp8_pad_inner_dim"), "1")
    values |= {"fp8_enable_fsdp_float8_all_gather": "0", "gpu_ids": "2,3"}
    elsewhere = (
        "config_file",
        "cpu",
        "multi_gpu",
        "tpu",
        "use_",
        "num_proc",
        "num_mach",
        "main_process_port",
    )
    flags = [flag for flag in accelerate.DIALECT.flags if not flag.name.startswith(elsewhere)]
    flags = [flag for flag in flags if sys.version_info >= (3, 11) or not flag.name.startswith("fsdp_activ")]
    words = {
        flag.name: f"--{flag.name}={values.get(flag.name, 2)}" if flag.takes_value else f"--{flag.name}"
        for flag in flags
    }
    base = "--use_deepspeed --num_processes 2"
    before, notes = translate(base), translate(f"{base} {' '.join(words.values())}")["notes"]
    unreported = [word for name, word in words.items() if f"--{name} is not needed" not in notes]
    assert 10 <= len(unreported) <= 20
    for word in unreported:
        assert translate(f"{base} {word}")["env"] != before["env"], f"{word} was dropped"


DEEPSPEED = {
    "--num_gpus 2": {
        "nproc": 2,
        "local_rank_flag": "--local_rank",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "notes": "",
    },
    "--num_gpu=2 --no_local_rank --module": {"nproc": 2, "local_rank_flag": "", "module": True},
    "--num_gpus -1 --num_nodes=-1 --include=": {"nproc": None, "nnodes": (1, 1), "env": ()},
    "--include localhost:3,1": {"nproc": 2, "CUDA_VISIBLE_DEVICES": "1,3", "hosts": None},
    "--num_gpus 1 --master_port 7 --master_addr a": {"master_port": 7, "master_address": ""},
    "--num_gpus 1 --hostfile None": {"hostfile": None, "notes": "there is no hostfile 'None'"},
    "--num_gpus 1 --log_level info -q": {"notes": "-q is not needed", "local_rank_flag": "--local_rank"},
    "-H hosts --master_port 7": {"hosts": "a:4,b:4,c:2", "master_port": 7, "local_rank_flag": "--local_rank"},
    "--hostfile hosts --num_nodes 2 --num_gpus 3": {"hosts": "a:3,b:3", "hostfile": None, "notes": ""},
    "--hostfile hosts -i c@a:2": {"hosts": "a:1,c:2"},
    "--hostfile hosts -e a@b:0,1@c:0,1": {
        "hosts": "b:2",
        "env_by_host": {"b": ("CUDA_VISIBLE_DEVICES=2,3", "ZE_AFFINITY_MASK=2,3")},
    },
    "--hostfile hosts --no_ssh --node_rank 2": {"nnodes": (3, 3), "nproc": 2, "store": "tcp://a:29501"},
    "--hosts a,b --num_gpus 2": {"hosts": "a:2,b:2"},
    "--enable_each_rank_log d": {"log_dir": "d", "hidden": {"": 3}},
    "--nproc_per_node 2 --pass-local-rank --use_env": {"local_rank_flag": "", "notes": ""},
}
ACCELERATE = {
    "--cpu": {"nproc": 1, "device": "cpu", "withheld": ("LOCAL_RANK",), "ACCELERATE_USE_CPU": "True"},
    "--num_processes 2": {"nproc": 2, "ACCELERATE_USE_CPU": None, "withheld": (), "notes": "only one"},
    "--multi-gpu --num-processes=4 -m --tee 1 --log_dir d -q --max_restarts 2": {
        "nproc": 4,
        "module": True,
        "prefixed": {"": 1},
        "max_restarts": 2,
        "OMP_NUM_THREADS": "1",
        "local_rank_flag": "",
        "notes": "-q is not needed",
    },
    "--config_file two.yaml": {"nproc": 4, "nnodes": (2, 2), "node_rank": 1, "store": "tcp://a:8"},
    "--config_file two.yaml --no-auth --machine_rank 0 --num_processes 2": {
        "nproc": 1,
        "node_rank": 0,
        "notes": "",
    },
    "--config_file two.yaml --rdzv_backend c10d": {"store": "tcp://a:7", "node_rank": None},
    "--config_file two.yaml --num_machines 1": {
        "nproc": 8,
        "store": None,
        "master_port": 7,
        "node_rank": None,
    },
    "--config one.json --nproc 2 --env OMP_NUM_THREADS=3": {"nproc": 2, "OMP_NUM_THREADS": "3", "notes": ""},
    "--config_file one.json --hosts a,b": {"hosts": "a:8,b:8"},
    "--config_file one.json --hosts a,b --num_processes 4": {"hosts": "a:2,b:2"},
    "--config_file open.yaml --nproc 2": {"nproc": 2},
    "--config_file cpu.yaml": {"hosts": "a:2,b:2", "device": "cpu", "notes": ""},
    "--config_file pdsh.yaml": {"hosts": "a:2,b:2", "local_rank_flag": "", "ACCELERATE_USE_CPU": "false"},
    "--config_file pdsh.yaml --deepspeed_exclusion_filter b": {"hosts": "a:4,c:2"},
    "--config_file stale.yaml": {
        "notes": "either: enable_cpu_affinity, fsdp_backward_prefetch_policy, tpu_name\n"
    },
    "--use_megatron_lm --num_processes 2 --megatron_lm_tp_degree 2": {
        "MEGATRON_LM_TP_DEGREE": "2",
        "notes": "",
    },
}
MISTAKES = {
    "--num_gpus 0": "from 1 up",
    "--num_gpus 2 --nproc 3": "contradicts --nproc",
    "--num_gpus 2 --include localhost:0": "give only one",
    "--num_gpus 2 --cpu": "keep to one of the two",
    "--num_gpus 2 --standalone": "keep to one of the two",
    "--num_nodes 2": "add --hostfile",
    "-H hosts --num_nodes 4": "more than the 3 hosts",
    "-H hosts -i d": "not among the hosts: a, b",
    "-H hosts -i c:2": "c has no slot 2",
    "-H hosts -e a@b@c": "leaves no slot",
    "-H hosts --no_ssh": "--node_rank, from 0 to 2",
    "-i localhost:0-3": "such as localhost:0,2",
    "--autotuning run": "not supported",
    "--tpu": "not supported",
    "--cpu --python /nowhere": "cannot start /nowhere",
    "--cpu --python false": "while loading Accelerate",
}
ACCELERATE_MISTAKES = {
    "--cpu --multi_gpu": "only use one of",
    "--mixed_precision half": "invalid choice",
    "--num_processes 0": "from 1 up",
    "--num_processes 2 --nproc 3": "contradicts --nproc",
    "--num_processes 4 --num_machines 2": "add --main_process_ip",
    "--config_file two.yaml --num_processes 3": "evenly by 2 machines",
    "--config_file open.yaml": "pass in `--num_processes`",
    "--config_file tpu.yaml": "tpu.yaml is not supported",
    "--config_file unknown.yaml": "num_proceses",
    "--config_file broken.yaml": "(?s)broken.yaml.*line 2",
    "--config_file empty.yaml": "the file is empty",
    "--config_file missing.yaml": "does not exist",
}


@pytest.mark.parametrize("line", DEEPSPEED)
def test_a_line_means_what_deepspeed_meant(translate, line):
    check(translate(line), DEEPSPEED[line])


@pytest.mark.parametrize("line", ACCELERATE)
def test_a_line_means_what_accelerate_meant(translate, quick_accelerate, line):
    check(translate(line), ACCELERATE[line])


@pytest.mark.parametrize("line", MISTAKES | ACCELERATE_MISTAKES)
def test_a_mistake_is_named(translate, request, line):
    if line in ACCELERATE_MISTAKES:
        request.getfixturevalue("quick_accelerate")
    with pytest.raises(click.UsageError, match=(MISTAKES | ACCELERATE_MISTAKES)[line]):
        translate(line)


def test_a_taken_port_is_left_as_accelerate_leaves_it(translate, quick_accelerate, closed_port):
    from dlaunch.store import net

    with net.listen("127.0.0.1", closed_port):
        result = translate(f"--multi_gpu --num_processes 2 --main_process_port {closed_port}")
    check(result, {"master_port": 0, "notes": "is taken"})


def test_a_count_of_gpus_stays_within_the_mask(translate, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    assert translate("--num_gpus 2")["CUDA_VISIBLE_DEVICES"] == "4,5"


def test_a_line_that_may_be_torchruns_or_deepspeeds_says_which_it_was_taken_for(translate):
    assert "add --num_gpus" in translate("--master_port 7", "ds.py")["notes"]
    assert (
        not translate("--master_port 7")["notes"] + translate("--nproc 2 --master_port 7", "ds.py")["notes"]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_deepspeeds_default_hostfile_and_variables_are_read(encoding, translate, tmp_path, monkeypatch):
    monkeypatch.setenv("BASE", "/x")
    lines = ["\ufeffA=1=2", "", "# B=1", 'export C="a b"', "D=${BASE}/y:$A", "RANK=0", "E=file", "F="]
    (tmp_path / ".deepspeed_env").write_text("\r\n".join(lines), encoding)
    check(translate("--num_gpus 2"), {"A": None, "notes": ".deepspeed_env is not read"})
    (tmp_path / "default-hostfile").write_text(FILES["hosts"])
    expected = {"A": "1=2", "B": None, "C": "a b", "D": "/x/y:1=2", "RANK": None, "E": "typed", "F": ""}
    check(translate("--num_gpus 1 --env E=typed"), {**expected, "hosts": "a:1,b:1,c:1", "notes": "RANK in"})
    (tmp_path / ".deepspeed_env").write_text("A=1\nB\n")
    with pytest.raises(click.UsageError, match="line 2: expected NAME=VALUE"):
        translate("--num_gpus 1")
