"""Prints each GPU's UUID, asked through its handle."""

import os

from dlaunch.collectives.device import nvidia

with nvidia.management() as nvml:
    print(*(nvml.nvmlDeviceGetUUID(gpu.handle) for gpu in nvidia.NVIDIA.visible(os.environ)))
