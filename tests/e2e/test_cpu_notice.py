"""A job that has accelerators, or asked for some, and runs on the CPU says so once, with cause and fix."""

import contextlib
import json
import re
import sys

import pytest

from dlaunch.collectives.device import requested
from support import devices, rocm, sysfs, tools
from support.jobs import DLAUNCH, Job, run, write_script
from support.programs import program
from support.sshd import Logins

pytestmark = pytest.mark.usefixtures("no_device_settings")

INIT = program("devices/show_gpus.py")
PYTHON = [sys.executable]
IN_SLURM = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "here"}
HIDDEN = (
    r"no accelerator is visible \(CUDA_VISIBLE_DEVICES=\) on \S+, though it has 2\. Correct or unset CUDA_"
)


def notices(*args, **options):
    return re.findall("(?:running|runs) on the CPU: (.*)", run(*args, **options).output)


def says(pattern, *args, **options):
    (notice,) = notices(*args, **options)
    assert re.search(pattern, notice), notice


@pytest.fixture
def hidden():
    return {**devices.nvidia(2), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def with_pci(tmp_path_factory):
    """A wrapper, under which the host has just these PCI devices, each a vendor and a class."""

    def wrap(*found):
        folder = tmp_path_factory.mktemp("host")
        sysfs.write(sysfs.pci_device(folder, ""))
        for slot, (vendor, kind) in enumerate(found):
            sysfs.write(sysfs.pci_device(folder, f"0000:0{slot}:00.0"), vendor=vendor, **{"class": kind})
        return sysfs.mounted(folder, "sys/bus")

    return wrap


@pytest.mark.parametrize(
    "line", ["--nproc 2", "--nproc_per_node 2 --standalone", "-n 2", "--gpus 0,1", "--dry-run", "--detach"]
)
def test_the_command_names_a_mask_that_hides_all_and_init_does_not_repeat_it(hidden, line):
    says(
        f"{HIDDEN}.*; --device cpu silences",
        *line.split(),
        INIT if line != "--detach" else "true",
        env=hidden,
    )


def test_ranks_without_a_visible_device_are_still_one_world_to_accelerate(hidden):
    assert "ACCELERATE_USE_CPU=true" in run("--nproc", 2, "--dry-run", INIT, env=hidden).stdout


def test_hosts_say_it_once_and_a_dry_run_foresees_it(two_hosts):
    with Logins(two_hosts) as logins:
        options = {"wrap": two_hosts.hosts[0].wrap, "env": {**logins.env, **devices.nvidia(1)}}
        for more in ([], ["--dry-run"]):
            says("has 2 ranks and 1 GPU", "--hosts", "node0:2,node1:2", *more, "true", **options)


def test_under_srun_a_later_node_says_it_if_the_first_has_no_cause(two_hosts):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "node[0-1]"}
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(
                Job(
                    "--no-auth",
                    "--nproc",
                    2,
                    "true",
                    wrap=host.wrap,
                    env={**step, "SLURM_NODEID": node, **own},
                )
            )
            for host, node, own in zip(two_hosts.hosts, "01", ({}, devices.nvidia(1)), strict=True)
        )
        assert first.wait(60) == second.wait(60) == 0, first.output + second.output
    assert "on the CPU" not in first.output and "has 2 ranks and 1 GPU" in second.output


def test_roles_say_it_once(hidden, tmp_path):
    roles = '[a]\ncommand = ["true"]\n[b]\ncommand = ["true"]\nnproc = 2\n'
    says(HIDDEN, "--roles", write_script(tmp_path, roles, "job.toml"), env=hidden)


def test_a_launched_function_says_it(hidden):
    says(HIDDEN, "-c", "import dlaunch, os; dlaunch.launch(os.getpid, nproc=2)", command=PYTHON, env=hidden)


def test_spawned_ranks_that_outnumber_the_devices_say_it():
    says("has 2 ranks and 1 GPU .* Spawn no more", program("devices/spawn_two.py"), env=devices.nvidia(1))


def test_the_health_check_warns(hidden):
    checks = json.loads(run("health-check", "--json", env=hidden).stdout)["checks"]
    (check,) = (check for check in checks if check["name"] == "placement")
    assert check["status"] == "warn" and "would run on the CPU" in check["detail"]
    assert "unset CUDA_VISIBLE_DEVICES" in check["fix"]


@pytest.mark.parametrize(
    "launcher",
    [
        [*tools.MPIEXEC, "-n", "2", *PYTHON],
        pytest.param([*tools.TORCHRUN, "--standalone", "--nproc-per-node=2"], marks=pytest.mark.slow),
        pytest.param(
            [*PYTHON, "-m", "paddle.distributed.launch", "--nproc_per_node=2"], marks=pytest.mark.slow
        ),
    ],
    ids=["mpiexec", "torchrun", "paddle"],
)
def test_init_says_it_once_under_another_launcher(launcher, tmp_path):
    job = run(INIT, command=launcher, env=devices.nvidia(1), cwd=tmp_path)
    output = "".join(log.read_text() for log in tmp_path.glob("log/workerlog.*")) or job.output
    assert output.count("running on the CPU") == 1
    assert "has 2 ranks and 1 GPU is visible. Start at most 1 on each node; DEVICE=cpu silences" in job.output


def test_init_says_it_without_a_launcher_and_not_again(hidden):
    says(HIDDEN, "-c", "import dlaunch; dlaunch.init().close(); dlaunch.init()", command=PYTHON, env=hidden)
    broken = {**devices.nvidia(2), "STAND_IN_NVML_ERROR": "9"}
    says("Driver Not Loaded.*Mend that", INIT, command=PYTHON, env=broken)


def test_whoever_asks_for_the_cpu_hears_nothing(hidden):
    env = {**hidden, "DEVICE": "cpu"}
    assert not notices("--device", "cpu", INIT, env=hidden)
    assert not notices("--gpus", "0", INIT, env=env)
    assert not notices(INIT, command=PYTHON, env=env)
    assert not notices("-c", "import dlaunch as d; d.device.set('cpu'); d.init()", command=PYTHON, env=hidden)


def test_hardware_without_a_driver_is_named_but_plain_graphics_are_not(with_pci):
    graphics = [("0x1002", "0x030000"), ("0x10de", "0x040300"), ("0x1a03", "0x030000")]
    for command in (DLAUNCH, PYTHON):
        assert not notices(INIT, command=command, wrap=with_pci(*graphics), env={"CUDA_VISIBLE_DEVICES": "0"})
    wrap = with_pci(*graphics, ("0x10de", "0x030200"))
    says("has some of NVIDIA's. Check that the driver", INIT, wrap=wrap)
    says("has some of NVIDIA's. Ask Slurm for GPUs", INIT, command=PYTHON, wrap=wrap, env=IN_SLURM)


def test_a_clusters_cpu_node_may_have_the_drivers_library(with_pci):
    env = {**devices.nvidia(2), "STAND_IN_NVML_ERROR": "9", **IN_SLURM}
    assert not notices(INIT, command=PYTHON, wrap=with_pci(), env=env)
    says("Driver Not Loaded", INIT, command=PYTHON, wrap=with_pci(), env={**env, "SLURM_JOB_GPUS": "0"})
    says("Driver Not Loaded", INIT, command=PYTHON, wrap=with_pci(("0x10de", "0x030200")), env=env)


def test_a_radeon_that_a_container_withholds_is_missed_only_beside_rocm(tmp_path):
    wrap = rocm.host(tmp_path, rocm.Gpu(rocm.RADEON, hidden=True))
    assert not notices("--dry-run", INIT, wrap=wrap)
    sysfs.write(tmp_path / "site/torch/lib", **{"libtorch_hip.so": ""})
    says("has some of AMD's", "--dry-run", INIT, wrap=wrap, env={"PYTHONPATH": str(tmp_path / "site")})


def test_a_request_is_quoted_where_no_device_is_to_be_seen():
    env = {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "NVIDIA_VISIBLE_DEVICES": "GPU-12ab"}
    says(
        r"the Kubernetes job has GPUs \(NVIDIA_VISIBLE_DEVICES=GPU-12ab\), but no accelerator", INIT, env=env
    )
    on_login_host = {"SLURM_JOB_ID": "7", "SLURM_GPUS": "4"}
    says("Start it on the job's nodes", INIT, command=PYTHON, env=on_login_host)


@pytest.mark.parametrize(
    ("variables", "scheduler"),
    [
        ("SLURM_JOB_ID=7 SLURM_JOB_GPUS=0", "Slurm"),
        ("SLURM_JOB_ID=7 SLURM_GPUS_PER_NODE=a100:4", "Slurm"),
        ("SLURM_JOB_ID=7 SLURM_TRES_PER_TASK=cpu:8,gres/gpu:1", "Slurm"),
        ("SLURM_JOB_ID=7 SLURM_TRES_PER_TASK=cpu=8,gres/gpumem=1 SLURM_GPUS=a100:0", None),
        ("PBS_JOBID=7.head CUDA_VISIBLE_DEVICES=GPU-12ab", "PBS"),
        (f"PBS_JOBID=7.head PBS_GPUFILE={__file__}", "PBS"),
        ("PBS_JOBID=7.head PBS_GPUFILE=/dev/null PBS_NGPUS=0 CUDA_VISIBLE_DEVICES=0", None),
        ("LSB_JOBID=7 LSB_EFFECTIVE_RSRCREQ=rusage[ngpus_physical=2.00]", "LSF"),
        ("LSB_JOBID=7 LSB_EFFECTIVE_RSRCREQ=select[ngpus>0]", None),
        ("JOB_ID=7 SGE_HGR_gpu_card=0", "Grid Engine"),
        ("KUBERNETES_SERVICE_HOST=10.0.0.1 NVIDIA_VISIBLE_DEVICES=all", None),
    ],
)
def test_what_counts_as_a_request(variables, scheduler):
    request = requested.request(dict(word.split("=", 1) for word in variables.split()))
    assert (request and request.scheduler) == scheduler


@pytest.mark.slow
def test_a_framework_that_is_built_for_the_cpu_is_named(tmp_path):
    """Any other build cannot use the stand-in driver either, which only init() finds out."""
    script = write_script(tmp_path, "import torch, dlaunch; dlaunch.init()")
    env, unable = devices.nvidia(2), r"torch 2\S+ cannot use NVIDIA's devices\. Install a build"
    says(unable, script, env=env)
    says(unable, script, command=PYTHON, env=env)


def test_the_build_is_read_without_importing_it(tmp_path):
    def foreseen(imports, version, framework="torch/version.py"):
        (path := tmp_path / framework).parent.mkdir(parents=True, exist_ok=True)
        write_script(tmp_path / framework.partition("/")[0], "raise SystemExit(1)", "__init__.py")
        path.write_text(version)
        return notices("--dry-run", write_script(tmp_path, f"import {imports}"), env=devices.nvidia(1))

    for_amd = "__version__ = '2.9.0+rocm6.4'\ncuda: Optional[str] = None\nhip: Optional[str] = '6.4'\n"
    assert "torch 2.9.0+rocm6.4 cannot use NVIDIA's" in foreseen("transformers", for_amd)[0]
    assert not foreseen("torch, jax", for_amd)
    assert not foreseen("torch", "__version__ = '2.9.0+cu128'\ncuda: Optional[str] = '12.8'\n")
    paddle = "full_version     = '3.3.1'\ncuda_version     = 'False'\n"
    assert "paddle 3.3.1 cannot use" in foreseen("paddle", paddle, "paddle/version/__init__.py")[0]
