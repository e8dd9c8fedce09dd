"""Memory and one kernel through CUDA's driver: a framework takes seconds to import, and may be absent."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import addressof, byref, c_float, c_size_t, c_uint32, c_void_p

from dlaunch.collectives.device.nvidia import call_driver

# Each thread starts from 0, does x = x * 1 + 1 four times a round, and stores x.
_COUNTING = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry count(.param .u64 results, .param .u32 rounds, .param .f32 one) {
    .reg .pred %more;
    .reg .u32 %left, %block, %width, %thread;
    .reg .u64 %place, %offset;
    .reg .f32 %x, %one;
    ld.param.u64 %place, [results];
    ld.param.u32 %left, [rounds];
    ld.param.f32 %one, [one];
    mov.f32 %x, 0f00000000;
AGAIN:
    fma.rn.f32 %x, %x, %one, %one;
    fma.rn.f32 %x, %x, %one, %one;
    fma.rn.f32 %x, %x, %one, %one;
    fma.rn.f32 %x, %x, %one, %one;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra AGAIN;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    mul.wide.u32 %offset, %thread, 4;
    cvta.to.global.u64 %place, %place;
    add.u64 %place, %place, %offset;
    st.global.f32 [%place], %x;
    ret;
}
"""
_THREADS_A_BLOCK, _STEPS_A_ROUND = 256, 4


@contextlib.contextmanager
def allocated(nbytes: int) -> Iterator[int]:
    address = c_void_p()
    call_driver("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    yield address.value or 0
    call_driver("cuMemFree_v2", address)  # not after an error: it would wait for work that may never end


def upload(device: int, host: int, nbytes: int) -> None:
    call_driver("cuMemcpyHtoD_v2", c_void_p(device), c_void_p(host), c_size_t(nbytes))


def download(host: int, device: int, nbytes: int) -> None:
    call_driver("cuMemcpyDtoH_v2", c_void_p(host), c_void_p(device), c_size_t(nbytes))


class Counter:
    """A kernel in which every thread counts in float32, on the current device."""

    def __init__(self) -> None:
        module, self._function = c_void_p(), c_void_p()
        call_driver("cuModuleLoadData", byref(module), _COUNTING)
        call_driver("cuModuleGetFunction", byref(self._function), module, b"count")

    def run(self, results: int, threads: int, steps: int) -> None:
        """Wait until `threads` numbers at `results` have reached `steps`. Both are powers of two."""
        values = c_void_p(results), c_uint32(steps // _STEPS_A_ROUND), c_float(1)
        arguments = (c_void_p * len(values))(*map(addressof, values))
        shape = threads // _THREADS_A_BLOCK, 1, 1, _THREADS_A_BLOCK, 1, 1
        call_driver("cuLaunchKernel", self._function, *shape, 0, None, arguments, None)
        call_driver("cuCtxSynchronize")
