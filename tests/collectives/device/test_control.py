"""`dlaunch.device` in one process. The frameworks are real, above stand-ins for their native cores."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import dlaunch
from dlaunch.collectives.device import Device
from support import devices, needs, stand_ins

PROGRAMS = Path(__file__).parents[1] / "programs"

pytestmark = pytest.mark.usefixtures("no_device_settings")

RUN_FILE = "import os, runpy, sys; runpy.run_path(sys.argv[1]); print(os.getpid())"


def run(script, env, tmp_path):
    """The stand-in drivers' and cores' calls in the script's own process."""
    log = tmp_path / "log"
    path = ":".join(filter(None, [str(script.parent), env.get("PYTHONPATH")]))
    env = {**env, "STAND_IN_LOG": str(log), "PYTHONPATH": path}
    pid = int(devices.python(RUN_FILE, script, env=env))
    return [call for call in devices.calls(log).get(pid, []) if not call.startswith("nvml")]


def test_a_device_is_its_name():
    device = pickle.loads(pickle.dumps(Device("cuda", 1)))
    assert (device, f"{device}", device.kind, device.index) == ("gpu:1", "gpu:1", "gpu", 1)
    assert {Device("cpu"), Device("xpu:0")} == {"cpu", "xpu:0"}
    for name in ("tpu:0", "gpu:-1", "gpu:", "gpu:1x", ""):
        with pytest.raises(dlaunch.DlaunchError, match="such as 'cpu', 'gpu:1'"):
            Device(name)


def test_on_the_cpu_the_generator_is_numpys(monkeypatch):
    monkeypatch.setenv("DEVICE", "cpu")
    generator = dlaunch.device.generator
    assert generator(None) is None
    assert generator(np.int32(7)).random() == np.random.default_rng(7).random()
    assert generator([7, 1]).random() == generator((7, np.int64(1))).random()
    seeds = [7, 8, [7], [7, 0], [7, 1], [1, 7], [71], [7, -1], [2**70]]
    assert len({generator(seed).random() for seed in seeds}) == len(seeds)
    for seed in (-1, 2**64, 1.5, "7", [], [1, None], [[1]]):
        with pytest.raises(dlaunch.DlaunchError, match="a seed is an int"):
            generator(seed)


def test_importing_and_asking_create_no_context(tmp_path):
    script = PROGRAMS / "device/asking.py"
    assert run(script, devices.nvidia(3), tmp_path) == []


@pytest.fixture
def frameworks():
    needs.package("torch"), needs.package("paddle")


def made_by(framework, calls):
    """Without the choices of device 0, which Paddle also makes as it starts and ends."""
    own = [call.partition(".")[2] for call in calls if call.startswith(f"{framework}.")]
    return [call for call in own if call != "set_device 0"]


@pytest.mark.usefixtures("frameworks")
def test_a_gpu_is_set_in_the_driver_and_in_each_loaded_framework(tmp_path):
    calls = run(PROGRAMS / "device/set_gpu.py", stand_ins.nvidia(3), tmp_path)
    assert [call for call in calls if call.startswith("cuCtx")] == [
        *("cuCtxSetCurrent 1", "cuCtxSetCurrent 1", "cuCtxSynchronize 1"),
        *("cuCtxSetCurrent 2", "cuCtxSynchronize 2", "cuCtxSetCurrent 0"),
    ]
    common = ["set_device 2", "synchronize 2", "empty_cache 2"]
    assert made_by("torch", calls) == common
    assert made_by("cupy", calls) == made_by("paddle", calls) == ["generator 1", *common]


@pytest.mark.usefixtures("frameworks")
def test_builds_for_the_cpu_are_left_alone(tmp_path):
    assert "cuCtxSynchronize 1" in run(PROGRAMS / "device/cpu_builds.py", devices.nvidia(2), tmp_path)


def test_cudas_errors_become_ours(tmp_path):
    script = PROGRAMS / "device/cuda_error.py"
    assert run(script, {**devices.nvidia(1), "STAND_IN_CUDA_ERROR": "803"}, tmp_path) == ["cuInit 0"]


@pytest.mark.usefixtures("frameworks")
def test_kunlunxins_xpu_is_paddles(tmp_path):
    calls = run(PROGRAMS / "device/set_kunlunxin.py", stand_ins.kunlunxin(2), tmp_path)
    assert {call for call in calls if call.startswith("xpu_")} == {"xpu_set_device 1", "xpu_wait 1"}
    assert made_by("paddle", calls) == ["set_device 1", "synchronize 1", "empty_cache 1", "generator 1"]


@pytest.mark.usefixtures("frameworks")
def test_intels_xpu_is_torchs(tmp_path):
    calls = run(PROGRAMS / "device/set_intel.py", stand_ins.intel(2), tmp_path)
    assert calls == ["torch.set_device 1", "torch.synchronize 1", "torch.empty_cache 1"]
