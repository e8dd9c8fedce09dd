"""Finding AMD's GPUs in a made-up KFD topology. The expected lists follow ROCr's and HIP's source."""

import json
import shutil
from pathlib import Path

import pytest

from support import devices, needs, rocm, stand_ins, sysfs
from support.rocm import RADEON, RYZEN, Gpu

PROGRAMS = Path(__file__).parents[1] / "programs"
ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"

pytestmark = pytest.mark.usefixtures("no_device_settings")


def listed(wrap, *cases, env=None):
    source = (PROGRAMS / "device/list_devices.py").read_text()
    return json.loads(devices.python(source, json.dumps(cases), env=env or {}, wrap=wrap))


def rocm_build(folder):
    sysfs.write(folder / "site/torch/lib", **{"libtorch_hip.so": ""})
    return {"PYTHONPATH": str(folder / "site")}


def test_the_three_masks_are_read_as_rocm_reads_them(tmp_path):
    expected = [
        ({}, [0, 1, 2, 3]),
        ({"GPU_DEVICE_ORDINAL": "1"}, [0, 1, 2, 3]),  # OpenCL's
        *(({name: mask}, []) for name in (ROCR, HIP, CUDA) for mask in ("", "-1", "NoDevFiles", "4")),
        *(({name: "3,GPU-0a01,-1,0"}, [3, 1]) for name in (ROCR, HIP, CUDA)),
        ({ROCR: " 2, 0x1 ,03,"}, [2, 1, 3]),
        ({ROCR: "1,0,1,2"}, [1, 0]),
        ({ROCR: "gpu-0A02,GPU-0a,1"}, [2]),
        ({ROCR: "1gpu"}, []),
        ({HIP: "1,0,1,2"}, [1, 0, 2]),
        ({HIP: "2, 0"}, [2]),
        ({HIP: "01"}, []),
        ({HIP: '"1,2"'}, [1, 2]),
        ({HIP: "GPU-0a,gpu-0a02"}, [0]),
        ({HIP: "1", CUDA: "2,3"}, [1]),
        ({HIP: "1", CUDA: ""}, [1]),
        ({HIP: "", CUDA: "0"}, []),
        ({ROCR: "3,2,1", HIP: "2,0"}, [1, 3]),
        ({ROCR: "3,2", CUDA: f"{rocm.uuid(2)},{rocm.uuid(0)}"}, [2]),
        ({ROCR: "1,2", CUDA: "1,2"}, [2]),
        ({ROCR: "2,3", CUDA: "2,3"}, []),  # from a Slurm that sets every maker's mask, and hides no device
    ]
    answers = listed(rocm.host(tmp_path, *[Gpu()] * 4), *(case for case, _ in expected))
    for (case, cards), (found, _) in zip(expected, answers, strict=True):
        assert found == list(map(rocm.uuid, cards)), case
    assert answers[-2][1] == f"1 GPU is visible ({ROCR}=1,2; {CUDA}=1,2)"
    assert f"so unset {CUDA}. Slurm sets both unless gres.conf has Flags=amd_gpu_env" in answers[-1][1]


def test_hidden_gpus_are_not_numbered_and_partitions_are_with_their_cards_address(tmp_path):
    wrap = rocm.host(tmp_path, Gpu(hidden=True), Gpu(partitions=8), Gpu())
    source = """
        from dlaunch.collectives.device.inventory import take_inventory
        found = take_inventory({"ROCR_VISIBLE_DEVICES": "8,7,0,9"}).devices
        print(len(set(found)), found[0].name, *(gpu.pci_address for gpu in found))
    """
    assert devices.python(source, env={}, wrap=wrap).split() == [
        *("3", "AMD", "gfx942"),
        *map(rocm.address, (2, 1, 1)),
    ]
    narrowing = (PROGRAMS / "device/narrow_to_last.py").read_text()
    assert json.loads(devices.python(narrowing, env={ROCR: "4,2"}, wrap=wrap)) == {HIP: "1"}
    assert json.loads(devices.python(narrowing, env={CUDA: "4,2"}, wrap=wrap)) == {HIP: "2", CUDA: "2"}


def test_a_device_file_that_is_closed_or_missing_is_named_with_its_fix(tmp_path):
    ordinary_user = [needs.program("setpriv"), "--bounding-set=-dac_override"]
    wrap = [*rocm.host(tmp_path, Gpu(), Gpu()), *ordinary_user]
    (tmp_path / "dev/dri/renderD129").chmod(0)
    ((found, summary),) = listed(wrap, {ROCR: "0"})
    assert found == [] and "need /dev/dri/renderD129: Permission denied; join its group" in summary
    (tmp_path / "dev/kfd").chmod(0)
    assert "need /dev/kfd: Permission denied; join its group" in listed(wrap, {})[0][1]
    (tmp_path / "dev/kfd").unlink()
    assert "a container needs --device /dev/kfd" in listed(wrap, {})[0][1]


def test_graphics_count_only_where_rocm_is_meant(tmp_path):
    meant = rocm_build(tmp_path), {HIP: "0"}
    laptop = rocm.host(tmp_path / "laptop", Gpu(RYZEN))
    answers = listed(laptop, {}, {CUDA: "0"}, *meant)
    assert [found for found, _ in answers] == [[], [], ["AMD gfx1103"], ["AMD gfx1103"]]
    assert answers[0][1] == "no accelerator is visible"
    answers = listed(laptop, {}, meant[0], env=devices.nvidia(1))
    assert [found for found, _ in answers] == [[devices.gpu_uuid(0)], ["AMD gfx1103"]]
    assert listed(laptop, {}, env=devices.intel("discrete"))[0][1] == "1 XPU is visible"

    answers = listed(rocm.host(tmp_path / "desktop", Gpu(RADEON), Gpu(RYZEN)), {}, meant[0], {HIP: "0,1"})
    assert [found for found, _ in answers] == [[], [rocm.uuid(0)], [rocm.uuid(0), "AMD gfx1103"]]
    assert "count only with a ROCm build of a framework, or with HIP_VISIBLE_DEVICES set" in answers[0][1]


def test_the_device_is_selected_in_the_hip_that_is_loaded_and_in_no_other(tmp_path):
    lib, log = stand_ins.rocm_installation() / "lib", tmp_path / "log"
    env = {"LD_LIBRARY_PATH": str(lib), "STAND_IN_DEVICES": "2", "STAND_IN_LOG": str(log)}
    source, wrap = (PROGRAMS / "device/select_amd.py").read_text(), rocm.host(tmp_path, *[Gpu()] * 3)
    devices.python(source, shutil.copy(lib / "libamdhip64.so.7", tmp_path), env=env, wrap=wrap)
    (calls,) = devices.calls(log).values()
    assert calls[0] == "hipSetDevice 1" and calls.count("hipDeviceSynchronize 1") == 1


def test_rccl_is_found_in_amds_wheels_and_by_its_variable(tmp_path):
    source = """
        from dlaunch.collectives.engines.ccl import loader, rccl
        try:
            print(rccl.load().title, loader.path_of(loader.open_library(rccl.SEARCH)))
        except Exception as error:
            print(error)
    """
    wheel = tmp_path / "_rocm_sdk_libraries_gfx94X_dcgpu"
    shutil.copytree(stand_ins.rocm_installation(), wheel)
    env = {"STAND_IN_NCCL_VERSION": "22705", "PYTHONPATH": str(tmp_path)}
    assert devices.python(source, env=env) == f"RCCL 2.27.5 {wheel}/lib/librccl.so.1\n"
    (wheel / "lib/librccl.so.1").rename(wheel / "lib/librccl.so")
    env = {"STAND_IN_NCCL_VERSION": "21212", "DLAUNCH_RCCL_LIBRARY": f"{wheel}/lib"}
    said = devices.python(source, env=env)
    assert "librccl.so is RCCL 2.12.12" in said and "or set DLAUNCH_RCCL_LIBRARY to a newer one" in said
