"""--device and --nproc auto, against stand-in drivers."""

import json
import sys

import pytest

from support import devices
from support.jobs import run, write_script
from support.programs import program
from support.sshd import Logins

pytestmark = pytest.mark.usefixtures("no_device_settings")

SHOW = program("devices/show_device.py")


def reports(job):
    lines = [json.loads(line[line.index('["') :]) for line in job.output.splitlines() if '["' in line]
    return [tuple(line[1:]) for line in sorted(lines)]


def test_auto_gives_each_visible_gpu_a_rank_and_the_agent_no_context(tmp_path):
    log = tmp_path / "log"
    env = {**devices.nvidia(4), "CUDA_VISIBLE_DEVICES": "3,1", "STAND_IN_LOG": str(log)}
    job = run(SHOW, env=env, command=[sys.executable, "-X", "importtime", "-m", "dlaunch"])
    assert reports(job) == [("0", None, "nccl", "gpu:0", 2), ("1", None, "nccl", "gpu:1", 2)]
    assert "2 ranks on 1 node, gpu, " in job.stderr
    assert devices.calls(log)[job.process.pid] == ["nvmlInit 0", "nvmlShutdown 0"]
    assert " pynvml\n" in job.stderr
    assert " numpy\n" not in job.stderr


def test_init_binds_the_rank_even_when_it_has_narrowed_its_own_mask():
    run("--device", "gpu", program("devices/narrow_own_mask.py"), env=devices.nvidia(3))


def test_the_two_makes_of_xpu_are_told_apart():
    job = run("--device", "xpu", "--env", "XPU_VISIBLE_DEVICES=0,2", SHOW, env=devices.kunlunxin(3))
    assert reports(job) == [(None, "0", "bkcl", "xpu:0", 2), (None, "1", "bkcl", "xpu:1", 2)]
    assert reports(run(SHOW, env=devices.intel("discrete"))) == [(None, "0", None, "xpu:0", 1)]


def test_more_ranks_than_gpus_run_on_the_cpu_with_a_notice():
    job = run("--nproc", 2, SHOW, env=devices.nvidia(1))
    assert reports(job) == [(None, None, "gloo", "cpu", 1)] * 2
    assert job.stderr.count("running on the CPU") == 1
    assert "has 2 ranks and 1 GPU is visible" in job.stderr


@pytest.mark.slow
def test_a_driver_that_hangs_is_named_and_does_not_stop_a_job(tmp_path):
    impatient = "from dlaunch.collectives.device import inventory; inventory.LISTING_SECONDS = 1\n"
    command = [sys.executable, "-c", impatient + "from dlaunch.launcher.cli import main; main()"]
    env = {**devices.nvidia(2), "STAND_IN_NVML_ERROR": "-1"}
    job = run(write_script(tmp_path, "print('trained')"), env=env, command=command)
    assert "did not list its devices in 1s" in job.stderr and "trained" in job.stdout


def test_a_broken_driver_is_named_and_does_not_stop_a_job():
    job = run(SHOW, env={**devices.nvidia(2), "STAND_IN_NVML_ERROR": "9"})
    assert reports(job) == [(None, None, "gloo", "cpu", 0)]
    assert "Driver Not Loaded" in job.stderr


@pytest.mark.parametrize("options", [("--device", "cpu"), ("--env", "DEVICE=cpu")])
def test_a_job_that_asks_for_the_cpu_leaves_the_driver_alone(options, tmp_path):
    log = tmp_path / "log"
    job = run(*options, SHOW, env={**devices.nvidia(2), "STAND_IN_LOG": str(log)})
    assert [report[:4] for report in reports(job)] == [(None, None, "gloo", "cpu")]
    assert "running on the CPU" not in job.stderr
    assert job.process.pid not in devices.calls(log)


@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        ("--device gpu --nproc 3", {}, "has 3 ranks and 2 GPUs are visible; use --nproc 2"),
        ("--device gpu", {"CUDA_VISIBLE_DEVICES": ""}, "no GPU is visible (CUDA_VISIBLE_DEVICES=)"),
        ("", {"DLAUNCH_DEVICE": "xpu"}, "no XPU is visible"),
        ("--device gpu", {"DEVICE": "cpu"}, "contradicts DEVICE=cpu"),
        ("--device tpu", {}, "'tpu' is not one of"),
    ],
)
def test_too_few_devices_are_refused_before_anything_starts(options, env, words):
    job = run(*options.split(), SHOW, env={**devices.nvidia(2), **env}, expect=2)
    assert words in job.stderr
    assert not job.stdout


@pytest.fixture
def uneven_gpus():
    """node0 has two GPUs and node1 has one."""
    return {**devices.nvidia(2), "STAND_IN_GPUS_node1": "w"}


UNEVEN = [("0", None, "nccl", "gpu:0", 2), ("1", None, "nccl", "gpu:1", 2), ("0", None, "nccl", "gpu:0", 1)]


def test_over_ssh_each_node_counts_its_own_and_a_difference_in_kind_ends_the_job(two_hosts, uneven_gpus):
    with Logins(two_hosts) as logins:

        def launch(*options, expect):
            options = ("--hosts", "node0,node1", *options, SHOW)
            return run(*options, wrap=two_hosts.infra.wrap, env={**logins.env, **uneven_gpus}, expect=expect)

        assert reports(launch(expect=0)) == UNEVEN
        mixed = launch("--nproc", 2, expect=2)
        for words in (
            "nodes disagree on --device",
            "node0 has gpu (nccl)",
            "node1 has cpu",
            "On node1, running on the CPU: node1 has 2 ranks and 1 GPU is visible",
            "counts its own",
        ):
            assert words in mixed.stderr
        refused = launch("--nproc", 2, "--device", "gpu", expect=2)
        assert "node1 has 2 ranks and 1 GPU is visible" in refused.stderr
        assert not mixed.stdout and not refused.stdout


def test_under_slurm_each_node_counts_its_own(slurm, uneven_gpus):
    settings = " ".join(f"{name}={value}" for name, value in uneven_gpus.items())
    job = slurm.submit("--nodes=2", "--wrap", f"{settings} dlaunch {SHOW}")
    assert job.wait() == 0, job.output
    assert reports(job) == UNEVEN
