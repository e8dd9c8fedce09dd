"""Each framework's ordinary training script, which knows nothing of its launcher, trains as one world."""

import json
import os
import sys
from pathlib import Path

import pytest

from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.rank_env import node_environment
from support import needs
from support.jobs import run
from support.programs import program

TRAINING = Path(__file__).with_name("training")


def train(folder, name, *options, ranks=2, env=None):
    script = TRAINING / f"train_{name}.py"
    assert "dlaunch" not in script.read_text().lower()
    env = {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu", **(env or {})}
    job = run("--nproc", ranks, "--no-prefix", "--verbose", *options, script, cwd=folder, env=env)
    results = [json.loads(line) for line in job.stdout.splitlines() if line.startswith('{"rank"')]
    assert sorted(result["rank"] for result in results) == list(range(ranks)), job.output
    assert len({tuple(result["seen"]) for result in results}) == ranks
    for result in results:
        assert result["world"] == ranks
        assert result["before"] != result["after"] == results[0]["after"]
    if name != "jax":  # which has no optimizer that dlaunch knows
        assert f" ran {2 if name == 'ddp' else 3} steps, " in job.stderr
    return job, results


def test_torch_ddp_with_dataloader_workers(tmp_path):
    needs.package("torch")
    job, results = train(tmp_path, "ddp", ranks=3)
    assert len({tuple(result["drawn"]) for result in results}) == 3
    assert "preloaded torch\n" in job.stderr


def test_torch_fsdp(tmp_path):
    needs.package("torch")
    job, results = train(tmp_path, "fsdp")
    assert [result["shard"] for result in results] == [[2, 4], [2, 4]]
    assert "preloaded torch\n" in job.stderr


def test_lightning(tmp_path):
    needs.package("lightning")
    job, _ = train(tmp_path, "lightning")
    assert "preloaded lightning, torch, torchmetrics\n" in job.stderr
    assert job.stdout.count("once, before there is a Trainer") == 1
    assert job.stderr.count("UserWarning: once, from the metrics") == 1


def test_accelerate(tmp_path):
    needs.package("accelerate")
    job, _ = train(tmp_path, "accelerate", "--cpu", "--num_processes", 2)
    assert "preloaded torch, accelerate\n" in job.stderr
    assert "left to the ranks: tqdm" in job.stderr


def test_the_transformers_trainer_learns_the_same_forked_as_fresh(tmp_path):
    needs.package("transformers")
    job, forked = train(tmp_path, "transformers")
    assert "preloaded torch, transformers\n" in job.stderr
    _, fresh = train(tmp_path, "transformers", "--preload", "none")
    assert forked[0]["after"] == fresh[0]["after"]


def test_deepspeed_zero(tmp_path):
    needs.package("deepspeed")
    _, results = train(tmp_path, "deepspeed", "--num_gpus", 2)
    assert [result["shard"] for result in results] == [2, 2]


def test_paddle_data_parallel(tmp_path):
    needs.package("paddle")
    job, _ = train(tmp_path, "paddle")
    assert "preloaded numpy\n" in job.stderr
    assert "reads its rank and its flags on import" in job.stderr


@pytest.mark.parametrize(
    ("options", "start"),
    [([], "preloaded jax, numpy"), (["--preload", "none"], "fresh"), (["env", sys.executable], "fresh")],
    ids=["forked", "fresh", "as a program"],
)
def test_jax_with_a_bare_initialize(tmp_path, options, start):
    needs.package("jax")
    job, _ = train(tmp_path, "jax", *options)
    assert start in job.stderr


def test_only_a_rank_that_imports_jax_has_open_mpis_variables():
    assert run("--nproc", 2, "--no-prefix", program("environment/look_for_jax.py")).stdout == "[]\n[]\n"


@pytest.mark.parametrize(
    ("job", "inherited", "device_file", "expected"),
    [
        ({}, {}, "null", "true"),
        ({"nproc": 1}, {}, "null", None),
        ({"device": "gpu", "device_library": "nccl"}, {}, "null", None),
        ({"leaves_devices": True}, {}, "null", None),
        ({}, {}, "kfd", None),
        ({}, {"PJRT_DEVICE": "TPU"}, "null", None),
        ({}, {"ACCELERATE_USE_CPU": "false"}, "null", "false"),
        ({"env": {"ACCELERATE_USE_CPU": "0"}}, {}, "null", "0"),
    ],
)
def test_accelerate_is_never_pushed_off_a_device(monkeypatch, job, inherited, device_file, expected):
    config = JobConfig(Program("script", "job.py", []), "job", **{"nproc": 2, **job})
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: [device_file] if path == "/dev" else listdir(path))
    assert node_environment(config, "node", inherited).get("ACCELERATE_USE_CPU") == expected
