"""`dlaunch.device` in one process. The frameworks' builds for accelerators are mocks."""

import pickle

import numpy as np
import pytest

import dlaunch
from dlaunch.collectives.device import Device
from support import devices

pytestmark = pytest.mark.usefixtures("no_device_settings")

PRELUDE = """
import os, sys, warnings
from unittest.mock import MagicMock, call
from dlaunch import DlaunchError, device
from dlaunch.collectives.device import bind_rank, library

def refusal(function, *arguments):
    try:
        function(*arguments)
    except DlaunchError as error:
        return str(error)
    raise AssertionError(f"{arguments} was accepted")

def mock(name):
    return sys.modules.setdefault(name, MagicMock())
"""


def run(script, env, tmp_path):
    """The stand-in drivers' calls in the script's own process."""
    log = tmp_path / "log"
    source = PRELUDE + f"if True:{script}\nprint(os.getpid())"
    pid = int(devices.python(source, env={**env, "STAND_IN_LOG": str(log)}).split()[-1])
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
    script = """
        import dlaunch.device
        assert dlaunch.device is device and "pynvml" not in sys.modules
        assert (device.count(), device.current(), library(device.current())) == (3, "gpu:0", "nccl")
        os.environ.update(LOCAL_RANK="2", LOCAL_WORLD_SIZE="3")
        assert device.current() == "gpu:2"
        os.environ["LOCAL_WORLD_SIZE"] = "4"
        assert device.current() == "cpu"
        from unittest.mock import patch
        with patch.dict(os.environ, PMI_RANK="4", PMI_SIZE="6", MPI_LOCALRANKID="1", MPI_LOCALNRANKS="3"):
            assert device.current() == "gpu:1"
        with patch.dict(os.environ, PADDLE_TRAINER_ID="0", PADDLE_TRAINERS_NUM="2", FLAGS_selected_gpus="1"):
            assert device.current() == "gpu:1"
        with patch.dict(os.environ, SLURM_PROCID="3", SLURM_STEP_NUM_TASKS="4", SLURM_GPUS_PER_TASK="1"):
            assert device.current() == "gpu:0"
        os.environ.update(LOCAL_WORLD_SIZE="3", DEVICE="CPU")
        assert (device.count(), bind_rank(), library("cpu")) == (0, "cpu", None)
        assert "DEVICE=cpu" in refusal(device.set, "gpu:0")
        os.environ.update(DEVICE="eth0")
        assert device.count() == 3
        os.environ.update(CUDA_VISIBLE_DEVICES="")
        assert (device.count(), bind_rank()) == (0, "cpu")
        assert "no accelerator is visible (CUDA_VISIBLE_DEVICES=)" in refusal(device.set, 0)
        device.synchronize(), device.empty_cache()
        assert "numpy" not in sys.modules
    """
    assert run(script, devices.nvidia(3), tmp_path) == []


def test_a_gpu_is_set_in_the_driver_and_in_each_loaded_framework(tmp_path):
    script = """
        assert device.set("cuda:1") == bind_rank() == device.current() == "gpu:1"
        assert "3 GPUs are visible" in refusal(device.set, "gpu:3")
        assert "no XPU is visible" in refusal(device.set, "xpu")
        refusal(device.set, None), refusal(device.set, -1)
        device.synchronize()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            assert device.generator(None) is None and not warned
            assert device.generator(1) is None and "no generator for gpu:1" in str(warned[0].message)

        cupy = mock("cupy")
        assert device.generator(5) is cupy.random.default_rng.return_value
        paddle = mock("paddle")
        device.generator(5)
        assert paddle.base.core.default_cuda_generator.mock_calls == [call(1), call().manual_seed(5)]
        torch = mock("torch")
        device.generator(5)
        assert torch.Generator.mock_calls == [call(device="cuda:1"), call().manual_seed(5)]

        device.set(2), device.synchronize(), device.empty_cache()
        used = [one for one in torch.cuda.method_calls if one != call.is_available()]
        assert used == [call.set_device(2), call.synchronize(2), call.empty_cache()]
        assert paddle.device.method_calls == [call.synchronize("gpu:2"), call.cuda.empty_cache()]
        cupy.cuda.Device.assert_has_calls([call(2), call().use()])
        cupy.get_default_memory_pool().free_all_blocks.assert_called_once()

        torch.cuda.is_available.return_value = False  # a build for the CPU
        device.set("gpu"), device.set("cpu")
        torch.cuda.set_device.assert_called_once()
        assert paddle.set_device.mock_calls == [call("gpu:2"), call("gpu:0"), call("cpu")]
        assert bind_rank() == "cpu"
    """
    calls = [call for call in run(script, devices.nvidia(3), tmp_path) if call != "cuInit 0"]
    assert calls == [
        *("cuCtxSetCurrent 1", "cuCtxSetCurrent 1", "cuCtxSynchronize 1"),
        *("cuCtxSetCurrent 2", "cuCtxSynchronize 2", "cuCtxSetCurrent 0"),
    ]


def test_cudas_errors_become_ours(tmp_path):
    script = """
        assert "cuInit failed: the stand-in is unwell (803)" in refusal(bind_rank)
    """
    assert run(script, {**devices.nvidia(1), "STAND_IN_CUDA_ERROR": "803"}, tmp_path) == ["cuInit 0"]


def test_kunlunxins_xpu_is_paddles(tmp_path):
    script = """
        torch, paddle = mock("torch"), mock("paddle")
        assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "bkcl")
        device.synchronize()
        paddle.set_device.assert_called_once_with("xpu:1")
        assert not torch.xpu.mock_calls and not torch.cuda.mock_calls
    """
    calls = run(script, devices.kunlunxin(2), tmp_path)
    assert set(calls) == {"xpu_set_device 1", "xpu_wait 1"}


def test_intels_xpu_is_torchs(tmp_path):
    script = """
        torch, paddle, cupy = mock("torch"), mock("paddle"), mock("cupy")
        assert (device.count(), device.set("xpu:1"), library("xpu:1")) == (2, "xpu:1", "oneccl")
        device.synchronize(), device.generator(3)
        torch.xpu.set_device.assert_called_once_with(1)
        torch.xpu.synchronize.assert_called_once_with(1)
        torch.Generator.assert_called_once_with(device="xpu:1")
        assert not paddle.method_calls and not cupy.method_calls
    """
    assert run(script, devices.intel("discrete", "discrete"), tmp_path) == []
