"""Machines with accelerators, on which an unchanged program sees its frameworks' tensors on a device.

    env = stand_ins.nvidia(2)       # torch, Paddle and CuPy on GPUs, and NCCL
    env = stand_ins.amd(2)          # torch on the GPUs of a rocm.host(), and RCCL
    env = stand_ins.kunlunxin(2)    # Paddle on XPUs, and BKCL
    env = stand_ins.intel(2)        # torch on XPUs, for the real oneCCL on host memory
    run("--nproc", 2, script, env=env)

Use the fixture `no_device_settings` with them. All of dlaunch is real, and so are torch's and Paddle's Python
layers and their kernels for the CPU. What stands in lies below those:

- drivers/    the vendors' drivers; see devices.py;
- libraries/  NCCL, RCCL with HIP, and BKCL, in a folder on PYTHONPATH where the wheels would put them;
- cores/      the devices' entry points in `torch._C` and libpaddle, and CuPy, which is native throughout.

A device's memory is the host's, behind an address on which the host faults. Work is done when a call returns.
There are streams, events, generators and CUDA graphs, but no framework's own back end for devices:
DDP runs on gloo. The launcher reads the frameworks' versions from disk, and so says that they cannot use
the devices.
"""

import atexit
import functools
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from dlaunch.collectives.engines.ccl.loader import in_wheels
from support import devices, needs

LIBRARIES, CORES = (Path(__file__).parent / name for name in ("libraries", "cores"))
XPURT_FILES = ("libxpurt.so", "libxpurt.so.2", "libxpurt.so.2.0.21")


def nvidia(count):
    return devices.nvidia(count) | cores("gpu", count, _nccl_wheel())


def amd(count):
    return cores("rocm", count, _rocm_torch_wheel())


def kunlunxin(count):
    return {"STAND_IN_XPUS": str(count)} | cores("kunlunxin", count, paddle_wheel())


def intel(count):
    """oneCCL's environment has no torch, and borrows this one's."""
    borrowed = {"STAND_IN_PACKAGES": sysconfig.get_path("platlib")}
    return devices.intel(*["discrete"] * count) | cores("intel", count) | borrowed


def cores(build, count, *wheels):
    """The variables that give the frameworks their builds for "gpu", "rocm", "kunlunxin" or "intel"."""
    path = os.pathsep.join(map(str, (*wheels, CORES)))
    return {"PYTHONPATH": path, "STAND_IN_BUILD": build, "STAND_IN_DEVICES": str(count)}


@functools.cache
def nccl_includes():
    """A compiler's flags for the real nccl.h."""
    header = next(in_wheels(["nvidia/nccl/include"], "nccl.h"), None)
    if header is None:
        needs.lacking("the Python package nvidia-nccl-cu12 (scripts/test --all)")
    cuda = _folder()  # the little that nccl.h takes from CUDA's headers
    (cuda / "cuda_fp16.h").touch()
    (cuda / "cuda_runtime.h").write_text(
        "#include <stddef.h>\n"
        "typedef struct CUstream_st *cudaStream_t;\ntypedef struct CUevent_st *cudaEvent_t;\n"
    )
    return f"-I{cuda}", f"-I{header.parent}"


@functools.cache
def nccl():
    """The file of NCCL's stand-in."""
    path = _folder() / "nvidia/nccl/lib/libnccl.so.2"
    _link("cc", path, *nccl_includes(), LIBRARIES / "nccl.c", "-lm", "-ldl", "-pthread")
    return path


def _nccl_wheel():
    return nccl().parents[3]


@functools.cache
def rocm_installation():
    """As /opt/rocm. RCCL is NCCL's source, built on HIP."""
    lib = _folder() / "lib"
    _link("cc", hip := lib / "libamdhip64.so.7", LIBRARIES / "amdhip64.c")
    sources = *nccl_includes(), LIBRARIES / "nccl.c", "-lm", "-ldl", "-pthread"
    _link("cc", lib / "librccl.so.1", *sources, "-Wl,--no-as-needed", hip, "-Wl,-rpath,$ORIGIN")
    return lib.parent


@functools.cache
def _rocm_torch_wheel():
    """What torch's wheel for ROCm adds to site-packages: copies that have lost their numbers."""
    (lib := _folder() / "torch/lib").mkdir(parents=True)
    (lib / "libtorch_hip.so").touch()
    for path in (rocm_installation() / "lib").iterdir():
        shutil.copy(path, lib / path.stem)
    return lib.parents[1]


@functools.cache
def paddle_wheel():
    """What the wheel for XPUs adds to site-packages. It has a copy of the runtime for each of its links."""
    site = _folder()
    libs, headers = site / "paddle/libs", site / "paddle/include/xpu"
    runtime = libs / "libxpurt.so.2"
    _link("cc", runtime, LIBRARIES / "xpurt.c")
    for name in set(XPURT_FILES) - {runtime.name}:
        shutil.copy(runtime, libs / name)
    _link("c++", libs / "libbkcl.so", LIBRARIES / "bkcl.cpp", runtime, "-Wl,-rpath,$ORIGIN")
    headers.mkdir(parents=True)
    shutil.copy(LIBRARIES / "bkcl.h", headers)
    return site


def _folder():
    folder = tempfile.mkdtemp(prefix="stand-in-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _link(compiler, path, *inputs):
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path]
    subprocess.run([needs.program(compiler), *flags, *inputs], check=True, timeout=60)
