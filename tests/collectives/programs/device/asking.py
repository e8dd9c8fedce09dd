"""Asking for the device, under each launcher's variables."""

import os
import sys
from unittest.mock import patch

from helpers import refusal

import dlaunch.device
from dlaunch import device
from dlaunch.collectives.device import bind_rank, library

assert dlaunch.device is device and "pynvml" not in sys.modules
assert (device.count(), device.current(), library(device.current())) == (3, "gpu:0", "nccl")
os.environ.update(LOCAL_RANK="2", LOCAL_WORLD_SIZE="3")
assert device.current() == "gpu:2"
os.environ["LOCAL_WORLD_SIZE"] = "4"
assert device.current() == "cpu"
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
