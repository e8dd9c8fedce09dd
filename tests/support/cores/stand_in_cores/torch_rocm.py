"""What sets torch's build for ROCm apart from that for CUDA, whose names it keeps."""

import ctypes
import os
import sys


def load_hip(version):
    version.hip = "7.0.51831"
    files = (f"{folder}/torch/lib/libamdhip64.so" for folder in sys.path)
    ctypes.CDLL(next(filter(os.path.exists, files)), os.RTLD_GLOBAL)  # as libtorch_global_deps.so does
