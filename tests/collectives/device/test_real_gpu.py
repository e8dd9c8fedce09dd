"""What only a real driver can confirm."""

from pathlib import Path

from support import devices
from support.jobs import run

PROGRAMS = Path(__file__).parents[1] / "programs"


def test_masks_count_as_in_the_real_driver(gpus):
    uuid = gpus[0].uuid
    masks = ["", "0", " 0", "0,", "0x", "0,0", "0,-1,1", "-1,0", "0,99", "99", "none", "GPU-", "MIG-"]
    masks += [uuid, uuid[:10], f"{uuid},{uuid}", f"{uuid},1", f"{uuid},GPU-zz"]
    source = (PROGRAMS / "device/count_gpus.py").read_text()
    counts = {mask: devices.python(source, env={"CUDA_VISIBLE_DEVICES": mask}).split() for mask in masks}
    assert {mask: pair for mask, pair in counts.items() if pair[0] != pair[1]} == {}


def test_each_rank_works_on_its_own_real_gpu(gpus):
    script = PROGRAMS / "device/own_gpu.py"
    assert ", gpu, " in run("--max-restarts", 1, script).stderr  # a restart makes even one rank a forked one
    run("--device", "gpu", "--nproc", len(gpus) + 1, script, expect=2)
