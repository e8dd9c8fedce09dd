"""Jobs on AMD's GPUs, with a made-up topology and stand-ins for HIP and RCCL."""

import json
import re

import pytest

from support import devices, needs, rocm, stand_ins, sysfs
from support.jobs import Job, eventually, pids, run, write_script
from support.programs import program
from support.rocm import Gpu
from support.roles import member, shown, write_roles

pytestmark = pytest.mark.usefixtures("no_device_settings")

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def test_torch_trains_on_the_rccl_and_hip_of_its_own_wheel(tmp_path):
    needs.package("torch")
    log, system = tmp_path / "log", stand_ins.rocm_installation()
    env = stand_ins.amd(2) | {ROCR: "2,0", "STAND_IN_LOG": str(log), "LD_LIBRARY_PATH": f"{system}/lib"}
    job = run(program("devices/train_on_amd.py"), env=env, wrap=rocm.host(tmp_path, *[Gpu()] * 3))
    copies = "torch/lib/libamdhip64.so", "torch/lib/librccl.so"
    assert sorted(map(json.loads, re.findall(r"has (\[.*)", job.stdout))) == [
        ["rccl", f"gpu:{index}", index, "nccl", *copies] for index in range(2)
    ]
    calls = devices.calls(log)
    assert job.process.pid not in calls
    waits = {call for each in calls.values() for call in each if call.startswith("hipDeviceSync")}
    assert waits == {"hipDeviceSynchronize 0", "hipDeviceSynchronize 1"}


def test_a_laptops_graphics_leave_a_job_on_the_cpu_without_a_word(tmp_path):
    script = write_script(tmp_path, "import os; print('told', os.environ['ACCELERATE_USE_CPU'])")
    job = run("--nproc", 2, script, wrap=rocm.host(tmp_path, Gpu(rocm.RYZEN)))
    assert "2 ranks on 1 node, cpu" in job.stderr and "GPU" not in job.stderr
    assert job.stdout.count("told true") == 2


def test_roles_and_flags_narrow_hips_mask_within_rocrs(tmp_path):
    wrap = rocm.host(tmp_path, *[Gpu()] * 6)
    roles = write_roles(
        tmp_path,
        trainer=member("show", nproc=2),
        by_cuda=member("show", env={CUDA: "0"}),
        by_rocr=member("show", env={ROCR: "3"}),
        reader=member("show", device="cpu"),
    )
    job = run("--roles", roles, env={ROCR: "1,2,3,4,5"}, wrap=wrap)
    masks = {
        label.split(":")[0]: [*map(facts["env"].get, (ROCR, HIP, CUDA, "FLAGS_selected_gpus"))]
        for label, (facts,) in sorted(shown(job).items())
    }
    assert masks == {
        "trainer": ["1,2,3,4,5", "1,3", None, "1"],
        "by_cuda": ["1,2,3,4,5", None, "0", "0"],
        "by_rocr": ["3", None, None, "0"],
        "reader": ["1,2,3,4,5", "", None, None],
    }
    for flags, mask in (("--gpus 5,3", "5,3"), ("--num_gpus 2", "3,4"), ("--include localhost:0,1", "0,1")):
        plan = run("--dry-run", *flags.split(), program("roles/member.py"), env={HIP: "3,4,5"}, wrap=wrap)
        assert f"{HIP}={mask}" in plan.stdout.split() and "on gpu:1" in plan.stdout, flags


def test_the_health_check_sums_on_rccl_and_reads_the_drivers_files(tmp_path):
    wrap, card = rocm.host(tmp_path, *[Gpu()] * 3), sysfs.pci_device(tmp_path, rocm.address(0))
    sysfs.write(card, mem_info_vram_used=100 << 30, mem_info_vram_total=192 << 30)
    sysfs.write(card / "ras", umc_err_count="ue: 2\nce: 5")
    sysfs.write(tmp_path / "sys/class/kfd/kfd/proc/77", **{f"vram_{rocm.gpu_id(0)}": 100 << 30})
    env = {"ROCM_PATH": str(stand_ins.rocm_installation()), "STAND_IN_DEVICES": "2", HIP: "2,0"}
    report = json.loads(run("health-check", "--json", env=env, wrap=wrap, expect=1).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert "on 2 ranks, by rccl in gpu memory" in checks["all-reduce"]["detail"]
    assert [checks[name]["status"] for name in ("device-library", "all-reduce", "compute")] == [
        "ok",
        "ok",
        "skip",
    ]
    detail, fix = checks["accelerators"]["detail"], checks["accelerators"]["fix"]
    assert re.fullmatch(r"gpu:1 has 2 uncorrected ECC errors; gpu:1 has 100.* held by .* \(pid 77\)", detail)
    assert rocm.address(0) in fix and "nvidia" not in fix


def test_status_has_the_drivers_figures_for_each_rank(tmp_path):
    wrap = rocm.host(tmp_path, Gpu(), Gpu())
    for card in range(2):
        folder = sysfs.pci_device(tmp_path, rocm.address(card))
        sysfs.write(folder, gpu_busy_percent=10 + card, mem_info_vram_used=1000 + card)
    script = write_script(tmp_path, "import os, signal; print('pid', os.getpid()); signal.pause()")

    def use():
        ranks = json.loads(run("status", "--json").stdout)["job"]["ranks"]
        return [(rank["gpu_percent"], rank["gpu_memory"]) for rank in ranks]

    with Job(script, wrap=wrap) as job:
        job.expect("pid", 2)
        eventually(lambda: use() == [(10, 1000), (11, 1001)], what=use)  # as in a container
        for pid in pids(job.stdout):
            sysfs.write(tmp_path / f"sys/class/kfd/kfd/proc/{pid}", **{f"vram_{rocm.gpu_id(1)}": 500})
        eventually(lambda: use() == [(11, 500)] * 2, what=use)
