"""A short run of arithmetic with a known answer. Its best time counts, which a busy host changes least."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_float, sizeof

from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.checks import CheckResult, Setting

_SECONDS, _LEAST_RUNS = 0.08, 5
_SIDE = 192
_GPU_THREADS, _GPU_STEPS = 1 << 20, 1 << 15
_SLOW_SHARE = 0.7  # of the median of this host's GPUs


def compute(setting: Setting) -> CheckResult:
    if setting.device == "xpu":
        return CheckResult("skip", "dlaunch has no kernel for XPUs")
    return _on_cpu() if setting.device == "cpu" else _on_gpus(setting.nproc)


def _on_cpu() -> CheckResult:
    # One core, so that hosts of different sizes compare.
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"))
    import numpy as np

    whole = np.arange(_SIDE * _SIDE).reshape(_SIDE, _SIDE) % 13
    matrix = whole.astype(np.float32)
    product = np.empty_like(matrix)
    score = 2 * _SIDE**3 / _best_time(lambda: np.matmul(matrix, matrix, out=product)) / 1e9
    if wrong := np.count_nonzero(product != whole @ whole):  # integers do not go through BLAS
        fix = "pip install --force-reinstall numpy; if that does not help, test the CPU and the memory"
        return CheckResult("fail", f"a matrix product has {wrong} wrong numbers", fix)
    return CheckResult("ok", f"{score:.0f} GFLOP/s on one core", compute=score)


def _on_gpus(nproc: int) -> CheckResult:
    from dlaunch.collectives.device.inventory import take_inventory
    from dlaunch.collectives.device.nvidia import NVIDIA
    from dlaunch.collectives.device.vendor import DeviceError

    found = take_inventory(os.environ, "gpu", to_count=True)
    if found.vendor is None:
        return CheckResult("skip", "no GPU is visible")
    if found.vendor is not NVIDIA:
        return CheckResult("skip", f"dlaunch has no kernel for {found.vendor.name}'s GPUs")
    count = min(nproc, len(found.devices))
    scores = []
    with ThreadPoolExecutor(count) as pool:
        for index, run in enumerate([pool.submit(_on_gpu, index) for index in range(count)]):
            try:
                scores.append(run.result())
            except DeviceError as error:
                fix = "see `nvidia-smi` and `dmesg -T | grep Xid`; test it with dcgmi diag -r 3"
                return CheckResult("fail", f"gpu:{index}: {error}", fix)
    least, usual = min(scores), statistics.median(scores)
    detail = f"{least:.0f} GFLOP/s on gpu:{scores.index(least)}" + (", the slowest" if count > 1 else "")
    if least < _SLOW_SHARE * usual:
        fix = "unless it is a lesser model, see what else runs on it, and nvidia-smi -q -d PERFORMANCE"
        return CheckResult("warn", f"{detail}; the median here is {usual:.0f}", fix, compute=least)
    return CheckResult("ok", detail, compute=least)


def _on_gpu(index: int) -> float:
    from dlaunch.collectives.device.nvidia import NVIDIA
    from dlaunch.collectives.device.vendor import DeviceError
    from dlaunch.launcher.health.host import cuda

    NVIDIA.select(index)
    counter, counts = cuda.Counter(), (c_float * _GPU_THREADS)()
    with cuda.allocated(sizeof(counts)) as results:
        seconds = _best_time(lambda: counter.run(results, _GPU_THREADS, _GPU_STEPS))
        cuda.download(addressof(counts), results, sizeof(counts))
    if bytes(counts) != bytes(c_float(_GPU_STEPS)) * _GPU_THREADS:
        wrong = sum(count != _GPU_STEPS for count in counts)
        raise DeviceError(f"{formatting.count(wrong, 'thread')} came to a wrong number")
    return 2 * _GPU_THREADS * _GPU_STEPS / seconds / 1e9


def _best_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times) < _SECONDS:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
