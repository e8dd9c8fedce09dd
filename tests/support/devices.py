"""Pretend accelerators: stand-ins for the vendors' drivers, which the real nvidia-ml-py and ctypes load.

    env = devices.nvidia(2)                  # variables that give a process two GPUs
    env = devices.nvidia("whole", "mig")     # or say what each is; see drivers/nvml.c
    run("--nproc", 2, script, env=env)

The stand-ins read their STAND_IN_* variables at each call; STAND_IN_GPUS_node1 wins on that host.
To give NVML more functions, pass `sources`: C files that may include "nvml_stand_in.h".
"""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from support import needs

DRIVERS = Path(__file__).parent / "drivers"
MASKS = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"),
    *("XPULINK_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
)


@functools.cache
def built(name, *sources):
    """A folder that holds only this shared library."""
    folder = tempfile.mkdtemp(prefix="stand-in-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{DRIVERS}", f"-Wl,-soname,{name}"]
    subprocess.run([needs.program("cc"), *flags, "-o", f"{folder}/{name}", *sources], check=True)
    return folder


def gpu_uuid(index):
    return f"GPU-ab{index:02x}0000-1111-2222-3333-444444444444"


def mig_uuid(gpu, instance):
    return f"MIG-cd{gpu:02x}{instance:02x}00-1111-2222-3333-444444444444"


def nvidia(*gpus, sources=(), pci=()):
    """`pci` has their addresses, such as "0000:3b:00.0"."""
    kinds = ["whole"] * gpus[0] if isinstance(gpus[0], int) else gpus
    folders = [
        built("libnvidia-ml.so.1", DRIVERS / "nvml.c", *sources),
        built("libcuda.so.1", DRIVERS / "cuda.c"),
    ]
    return _variables(folders, STAND_IN_GPUS="".join(kind[0] for kind in kinds), STAND_IN_PCI=",".join(pci))


def kunlunxin(count):
    return _variables([built("libxpurt.so", DRIVERS / "xpurt.c")], STAND_IN_XPUS=str(count))


def intel(*gpus):
    """Each is "discrete", "tiled" or "integrated"."""
    folder = built("libze_loader.so.1", DRIVERS / "level_zero.c")
    return _variables([folder], STAND_IN_INTEL="".join(kind[0] for kind in gpus))


def _variables(folders, **settings):
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, **settings}


def python(source, *arguments, env, wrap=()):
    """Run a script to its end, and return what it printed. The loader reads its path only at start."""
    command = [*wrap, sys.executable, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def calls(log):
    """What the stand-ins wrote to the file that STAND_IN_LOG names, as {pid: [call, ...]}."""
    by_process = {}
    for line in log.read_text().splitlines() if log.exists() else ():
        pid, _, call = line.partition(" ")
        by_process.setdefault(int(pid), []).append(call)
    return by_process
