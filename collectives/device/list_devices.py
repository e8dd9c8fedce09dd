"""A script that lists devices, for runtimes that cannot do so without starting up.

Such a runtime does not survive a fork, reads its mask only once, and may hang, so it gets a process of its
own. Standard library only.
"""

from __future__ import annotations

import ctypes
import struct
import sys

# From Level Zero's ze_api.h.
_ZE_GPU_ONLY, _ZE_UNINITIALIZED, _ZE_PROPERTIES, _ZE_GPU, _ZE_INTEGRATED = 1, 0x78000001, 3, 1, 1
# ze_device_properties_t: of its fields, type, flags and name.
_ZE_LAYOUT = struct.Struct("16xI8xI80x256s")


def _check(function: str, code: int) -> None:
    if code:
        sys.exit(f"{function} failed with code {code & 0xFFFFFFFF:#x}")


def _handles(library: ctypes.CDLL, function: str, *parent: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32()
    _check(function, library[function](*parent, ctypes.byref(count), None))
    handles = (ctypes.c_void_p * count.value)()
    _check(function, library[function](*parent, ctypes.byref(count), handles))
    return [ctypes.c_void_p(handle) for handle in handles]


def level_zero(library: ctypes.CDLL) -> list[str]:
    if (code := library.zeInit(_ZE_GPU_ONLY)) == _ZE_UNINITIALIZED:  # the loader found no device
        return []
    _check("zeInit", code)
    discrete: list[str] = []
    integrated: list[str] = []
    for driver in _handles(library, "zeDriverGet"):
        for device in _handles(library, "zeDeviceGet", driver):
            properties = ctypes.create_string_buffer(struct.pack("I", _ZE_PROPERTIES), _ZE_LAYOUT.size)
            _check("zeDeviceGetProperties", library.zeDeviceGetProperties(device, properties))
            kind, flags, name = _ZE_LAYOUT.unpack(properties.raw)
            if kind == _ZE_GPU:
                (integrated if flags & _ZE_INTEGRATED else discrete).append(name.split(b"\0")[0].decode())
    return discrete or integrated  # as torch numbers them


def xpurt(library: ctypes.CDLL) -> list[str]:
    count = ctypes.c_int()
    _check("xpu_device_count", library.xpu_device_count(ctypes.byref(count)))
    return ["Kunlunxin XPU"] * count.value


MARK = "device: "  # a runtime may print too

if __name__ == "__main__":
    for found in {"level_zero": level_zero, "xpurt": xpurt}[sys.argv[1]](ctypes.CDLL(sys.argv[2])):
        print(f"\n{MARK}{found}")
