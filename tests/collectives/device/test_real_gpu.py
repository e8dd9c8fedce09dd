"""What only a real driver can confirm."""

from support import devices
from support.jobs import run, write_script

COUNTS = """
    import ctypes
    import dlaunch

    ours, cuda, theirs = dlaunch.device.count(), ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(theirs))
    print(ours, theirs.value)
"""
RANK = """
    import os
    import dlaunch, torch

    device, index = dlaunch.device, int(os.environ["LOCAL_RANK"])
    assert device.count() == torch.cuda.device_count() == int(os.environ["WORLD_SIZE"])
    assert device.current() == device.set("gpu") == f"gpu:{index}"
    assert torch.cuda.current_device() == index
    draws = [torch.rand(1 << 22, device="cuda", generator=device.generator([1, index])) for _ in range(2)]
    assert torch.equal(*draws)
    del draws
    device.synchronize()
    held = torch.cuda.memory_reserved()
    device.empty_cache()
    assert torch.cuda.memory_reserved() < held
"""


def test_masks_count_as_in_the_real_driver(gpus):
    uuid = gpus[0].uuid
    masks = ["", "0", " 0", "0,", "0x", "0,0", "0,-1,1", "-1,0", "0,99", "99", "none", "GPU-", "MIG-"]
    masks += [uuid, uuid[:10], f"{uuid},{uuid}", f"{uuid},1", f"{uuid},GPU-zz"]
    counts = {mask: devices.python(COUNTS, env={"CUDA_VISIBLE_DEVICES": mask}).split() for mask in masks}
    assert {mask: pair for mask, pair in counts.items() if pair[0] != pair[1]} == {}


def test_each_rank_works_on_its_own_real_gpu(gpus, tmp_path):
    script = write_script(tmp_path, RANK)
    assert ", gpu, " in run("--max-restarts", 1, script).stderr  # a restart makes even one rank a forked one
    run("--device", "gpu", "--nproc", len(gpus) + 1, script, expect=2)
