"""Sums over all ranks in device memory, for values that start and end on the host."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.communicator import Communicator
from dlaunch.collectives.device import amd, selection
from dlaunch.collectives.device.control import synchronize
from dlaunch.collectives.device.xpu import call_runtime
from dlaunch.collectives.engines.ccl.comm import CclComm
from dlaunch.collectives.engines.ccl.engine import CclEngine
from dlaunch.collectives.engines.ccl.library import load_ccl
from dlaunch.collectives.errors import CommunicationError
from dlaunch.launcher.health.host import cuda

Values = NDArray[np.float32]
Summing = Callable[[Values], Values]

_TO_HOST, _TO_DEVICE = 0, 1


class Unavailable(Exception):
    """Some rank lacks what it takes to try. Every rank raises it."""


@contextlib.contextmanager
def summing(comm: Communicator, timeout: float) -> Iterator[Summing]:
    if reason := next(filter(None, comm.all_gather_object(_lack(comm))), None):
        raise Unavailable(reason)
    if comm.backend == "oneccl":
        torch = importlib.import_module("torch")
        yield lambda values: comm.all_reduce(torch.from_numpy(values).to(str(comm.device))).cpu().numpy()
        return
    # The communicator takes only a framework's arrays. Its engine takes addresses.
    vendor = load_ccl(comm.backend)
    selection.select(comm.device)  # again: HIP is there only once RCCL has brought it
    group_id = comm.broadcast_object(vendor.make_id() if comm.rank == 0 else None)
    engine = CclEngine(CclComm(vendor, group_id, comm.rank, comm.size, comm.device.index, timeout))
    on_device = {"nccl": _on_nvidia, "rccl": _on_amd, "bkcl": _on_kunlunxin}[comm.backend]

    def summed(values: Values) -> Values:
        values = values.copy()
        with on_device(values.ctypes.data, values.nbytes) as address:
            engine.try_queue_all_reduce(address, address, values.size, "float32", "sum", 0)
            synchronize()
        return values

    yield summed
    engine.close()


def _lack(comm: Communicator) -> str:
    try:
        if comm.backend == "oneccl" and not importlib.import_module("torch").xpu.is_available():
            return "only torch can allocate on Intel's devices, and this build of it sees none"
        load_ccl(comm.backend)
    except ImportError as error:
        return f"only torch can allocate on Intel's devices: {error}"
    except CommunicationError as error:
        return str(error)
    return ""


@contextlib.contextmanager
def _on_nvidia(host: int, nbytes: int) -> Iterator[int]:
    with cuda.allocated(nbytes) as device:
        cuda.upload(device, host, nbytes)
        yield device
        cuda.download(host, device, nbytes)


@contextlib.contextmanager
def _on_amd(host: int, nbytes: int) -> Iterator[int]:
    device, size = c_void_p(), c_size_t(nbytes)
    amd.call_runtime("hipMalloc", byref(device), size)
    amd.call_runtime("hipMemcpyHtoD", device, c_void_p(host), size)
    yield device.value or 0
    amd.call_runtime("hipMemcpyDtoH", c_void_p(host), device, size)
    amd.call_runtime("hipFree", device)


@contextlib.contextmanager
def _on_kunlunxin(host: int, nbytes: int) -> Iterator[int]:
    device, size = c_void_p(), c_uint64(nbytes)
    call_runtime("xpu_malloc", byref(device), size, 0)
    call_runtime("xpu_memcpy", device, c_void_p(host), size, _TO_DEVICE)
    yield device.value or 0
    call_runtime("xpu_memcpy", c_void_p(host), device, size, _TO_HOST)
    call_runtime("xpu_free", device)
