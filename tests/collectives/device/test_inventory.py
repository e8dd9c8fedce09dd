"""Counting devices, against stand-in drivers and through the real nvidia-ml-py."""

import json
from pathlib import Path

import pytest

from support import devices
from support.devices import gpu_uuid, mig_uuid

PROGRAMS = Path(__file__).parents[1] / "programs"

pytestmark = pytest.mark.usefixtures("no_device_settings")


def listed(env, *cases):
    return json.loads(
        devices.python(
            (PROGRAMS / "device/list_devices.py").read_text(), json.dumps(cases), env=env
        ).splitlines()[-1]
    )


def check_masks(env, expected):
    answers = listed(env, *({} if mask is None else {"CUDA_VISIBLE_DEVICES": mask} for mask in expected))
    assert {mask: uuids for mask, (uuids, _) in zip(expected, answers, strict=True)} == expected


def test_a_mask_is_read_as_cuda_reads_it_and_without_cuda(tmp_path):
    places = {
        None: [0, 1, 2, 3],
        "": [],
        "2,0": [2, 0],
        " 3, 1,": [3, 1],
        "0,2,-1,1": [0, 2],
        "1,4,0": [1],
        "1gpu2,2ampere": [1, 2],
        "0,1,0": [],
        "-1": [],
        "NoDevFiles": [],
        f"{gpu_uuid(3)},GPU-ab01": [3, 1],
        "GPU-ab02,GPU-ab0,GPU-ab01": [2],
        "GPU-ab02,1": [2],
        "1,GPU-ab02": [1],
        "GPU-ff": [],
        mig_uuid(0, 0): [],
    }
    log = tmp_path / "log"
    expected = {mask: list(map(gpu_uuid, shown)) for mask, shown in places.items()}
    check_masks({**devices.nvidia(4), "STAND_IN_LOG": str(log)}, expected)
    (calls,) = devices.calls(log).values()
    assert set(calls) == {"nvmlInit 0", "nvmlShutdown 0"}


def test_before_driver_570_a_process_sees_one_mig_instance_at_most():
    check_masks(
        devices.nvidia("whole", "mig", "mig", "empty") | {"STAND_IN_DRIVER": "565.57.01"},
        {
            None: [mig_uuid(1, 0)],
            "0": [gpu_uuid(0)],
            "2": [mig_uuid(2, 0)],
            "3": [],
            mig_uuid(2, 1): [mig_uuid(2, 1)],
            f"MIG-cd0101,{mig_uuid(2, 0)}": [mig_uuid(1, 1)],
            f"MIG-{gpu_uuid(2)}/6/0": [mig_uuid(2, 1)],
            f"MIG-{gpu_uuid(2)}/9/0": [],
            "MIG-cd": [],
        },
    )


def test_from_driver_570_a_process_sees_whole_gpus_and_one_compute_instance_of_each_gpu_instance():
    env = devices.nvidia("whole", "mig", "compute", "empty") | {"STAND_IN_DRIVER": "570.86.15"}
    check_masks(
        env,
        {
            None: [gpu_uuid(0), mig_uuid(1, 0), mig_uuid(1, 1), mig_uuid(2, 0)],
            f"MIG-cd0101, {mig_uuid(2, 0)},GPU-ab00": [mig_uuid(1, 1), mig_uuid(2, 0), gpu_uuid(0)],
            "GPU-ab00,MIG-cd0100,MIG-ff,MIG-cd0101": [gpu_uuid(0), mig_uuid(1, 0)],
            "MIG-cd0201,MIG-cd0200": [mig_uuid(2, 1)],
            "MIG-cd0100,MIG-cd0100": [],
        },
    )
    check_masks(env | {"STAND_IN_CUDA_ORDER": "cd0101,ab0000"}, {"1,0": [mig_uuid(1, 1), gpu_uuid(0)]})


def test_only_on_a_host_of_mixed_gpus_is_cuda_asked_for_its_order_and_in_another_process(tmp_path):
    log = tmp_path / "log"
    env = devices.nvidia("small", "whole", "whole") | {"STAND_IN_LOG": str(log)}
    answers = listed(
        env | {"STAND_IN_CUDA_ORDER": "ab0100,ab0200,ab0000"},
        {},
        {},
        {"CUDA_VISIBLE_DEVICES": "0", "STAND_IN_CUDA_ORDER": "ab0100"},
        {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        {"CUDA_VISIBLE_DEVICES": "GPU-ab00"},
        {"CUDA_VISIBLE_DEVICES": "2", "STAND_IN_CUDA_ERROR": "999"},
        {"STAND_IN_GPUS": "ww", "STAND_IN_PCI": "0000:c1:00.0,0000:3b:00.0"},
    )
    expected = [1, 2, 0], [1, 2, 0], [1], [0], [0], [2], [1, 0]
    assert [uuids for uuids, _ in answers] == [list(map(gpu_uuid, each)) for each in expected]
    own, *others = devices.calls(log).values()
    assert "cuInit 0" not in own and others == [["cuInit 0"]] * 3
    log.unlink()
    assert devices.python("import dlaunch; print(dlaunch.device.count())", env=env) == "3\n"
    assert len(devices.calls(log)) == 1, "a rank only counts"


def test_gpus_that_a_cgroup_denies_are_not_numbered():
    check_masks(devices.nvidia("denied", "whole", "denied", "whole"), {"1": [gpu_uuid(3)], "2": []})


def test_a_gpu_has_its_pci_address_as_sysfs_spells_it_and_an_instance_its_parents():
    script = """
        from dlaunch.collectives.device.inventory import take_inventory
        print(*(take_inventory({"CUDA_VISIBLE_DEVICES": mask}).devices[0].pci_address for mask in "01"))
    """
    env = devices.nvidia("whole", "mig", pci=["0000:3b:00.0", "000a:c1:00.0"])
    assert devices.python(script, env=env).split() == ["0000:3b:00.0", "000a:c1:00.0"]


def test_a_failing_driver_counts_as_no_device_and_is_quoted():
    lost, mismatch = listed(devices.nvidia("whole", "lost"), {}, {"STAND_IN_NVML_ERROR": "18"})
    assert lost[0] == mismatch[0] == []
    assert "GPU is lost" in lost[1]
    assert "version mismatch" in mismatch[1]


def test_handles_are_good_while_nvml_is_held():
    script = PROGRAMS / "device/nvml_handles.py"
    env = {**devices.nvidia(3), "CUDA_VISIBLE_DEVICES": "2,0"}
    assert devices.python(script.read_text(), env=env).split() == [gpu_uuid(2), gpu_uuid(0)]


def test_the_first_of_kunlunxins_masks_that_is_set_wins():
    answers = listed(
        devices.kunlunxin(4),
        {},
        {"CUDA_VISIBLE_DEVICES": "0,1,2"},
        {"CUDA_VISIBLE_DEVICES": "0,1,2", "XPU_VISIBLE_DEVICES": "3,1"},
        {"XPU_VISIBLE_DEVICES": "3,1", "XPULINK_VISIBLE_DEVICES": ""},
        {"STAND_IN_XPUS": "-7"},
    )
    assert [len(found) for found, _ in answers] == [4, 3, 2, 0, 0]
    assert answers[2][1] == "2 XPUs are visible (XPU_VISIBLE_DEVICES=3,1)"
    assert "xpu_device_count failed with code 0x7" in answers[4][1]


def intel_paths(answers):
    """Such as 1 for the second GPU, and 1.0 for its first tile."""
    return [
        [uuid[1] + ("" if uuid[3] == "0" else f".{int(uuid[3]) - 1}") for uuid in found]
        for found, _ in answers
    ]


def test_intels_integrated_gpu_counts_only_when_there_is_no_other():
    answers = listed(
        devices.intel("discrete", "discrete", "integrated"),
        {},
        {"ZE_AFFINITY_MASK": "1"},
        {"ONEAPI_DEVICE_SELECTOR": "level_zero:2"},
        {"STAND_IN_INTEL": "i"},
        {"STAND_IN_INTEL": ""},
    )
    assert intel_paths(answers) == [["0", "1"], ["1"], ["2"], ["0"], []]
    assert answers[-1][1] == "no accelerator is visible"


def test_sycls_selector_filters_what_level_zeros_mask_leaves():
    expected = {
        "": "0 1 2 3",
        "level_zero:0,1": "0 1",
        "LEVEL_ZERO:GPU": "0 1 2 3",
        "opencl:*": "",
        "opencl:0;*:2,9": "2",
        "*:cpu": "",
        "level_zero:*;!level_zero:1": "0 2 3",
        "!*:cpu;!level_zero:0": "1 2 3",
        "level_zero:*.*": "2.0 2.1 3.0 3.1",
        "level_zero:0,3.1": "0 3.1",
        "0,1": "",
    }
    cases = [{"ONEAPI_DEVICE_SELECTOR": selector} for selector in expected]
    both = {"ZE_AFFINITY_MASK": "2,3", "ONEAPI_DEVICE_SELECTOR": "level_zero:1"}
    *answers, layered = listed(devices.intel("discrete", "discrete", "tiled", "tiled"), *cases, both)
    assert dict(zip(expected, map(" ".join, intel_paths(answers)), strict=True)) == expected
    assert "ONEAPI_DEVICE_SELECTOR must read like level_zero:0,1" in answers[-1][1]
    assert intel_paths([layered]) == [["3"]]
    assert layered[1] == "1 XPU is visible (ZE_AFFINITY_MASK=2,3; ONEAPI_DEVICE_SELECTOR=level_zero:1)"


@pytest.mark.parametrize(
    ("make", "outer", "narrowed"),
    [
        (lambda: devices.intel(*"ddd"), {"ZE_AFFINITY_MASK": "0,2"}, {"ZE_AFFINITY_MASK": "2"}),
        (lambda: devices.intel(*"idd"), {}, {"ZE_AFFINITY_MASK": "2"}),
        (
            lambda: devices.intel(*"dt"),
            {"ONEAPI_DEVICE_SELECTOR": "*:*.*"},
            {"ONEAPI_DEVICE_SELECTOR": "level_zero:1.1"},
        ),
        (
            lambda: devices.nvidia(*"wm"),
            {"STAND_IN_DRIVER": "580.1"},
            {"CUDA_VISIBLE_DEVICES": mig_uuid(1, 1)},
        ),
        (lambda: devices.nvidia(*"ew"), {}, {"CUDA_VISIBLE_DEVICES": gpu_uuid(1)}),
    ],
)
def test_a_narrowed_mask_shows_just_the_devices_that_it_was_made_for(make, outer, narrowed):
    script = (PROGRAMS / "device/narrow_to_last.py").read_text()
    assert json.loads(devices.python(script, env=make() | outer)) == narrowed
