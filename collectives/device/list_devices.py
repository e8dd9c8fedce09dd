"""A script that lists devices, for runtimes that cannot do so without starting up.

Such a runtime does not survive a fork, reads its mask only once, and may hang, so it gets a process of its
own. Standard library only.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys

Found = dict[str, object]  # the fields of an Accelerator

# From Level Zero's ze_api.h.
_ZE_GPU_ONLY, _ZE_UNINITIALIZED, _ZE_PROPERTIES, _ZE_GPU, _ZE_INTEGRATED = 1, 0x78000001, 3, 1, 1
_ZE_PCI_PROPERTIES = 0x10008
# ze_device_properties_t: of its fields, type, flags, uuid and name.
_ZE_LAYOUT = struct.Struct("16xI8xI64x16s256s")
_ZE_PCI_LAYOUT = struct.Struct("16x4I16x")  # ze_pci_ext_properties_t: domain, bus, device and function
_CUDA_NO_DEVICE = 100


def _check(function: str, code: int) -> None:
    if code:
        sys.exit(f"{function} failed with code {code & 0xFFFFFFFF:#x}")


def _handles(library: ctypes.CDLL, function: str, *parent: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32()
    _check(function, library[function](*parent, ctypes.byref(count), None))
    handles = (ctypes.c_void_p * count.value)()
    _check(function, library[function](*parent, ctypes.byref(count), handles))
    return [ctypes.c_void_p(handle) for handle in handles]


def level_zero(library: ctypes.CDLL) -> list[Found]:
    """With the tiles of each, and their parts, if SYCL's selector names any."""
    if (code := library.zeInit(_ZE_GPU_ONLY)) == _ZE_UNINITIALIZED:  # the loader found no device
        return []
    _check("zeInit", code)
    drivers = _handles(library, "zeDriverGet")
    devices = [device for driver in drivers for device in _handles(library, "zeDeviceGet", driver)]
    return _ze_gpus(library, devices, "", 2 if "." in os.environ.get("ONEAPI_DEVICE_SELECTOR", "") else 0)


def _ze_gpus(library: ctypes.CDLL, devices: list[ctypes.c_void_p], parent: str, depth: int) -> list[Found]:
    found: list[Found] = []
    for index, device in enumerate(devices):
        properties = ctypes.create_string_buffer(struct.pack("I", _ZE_PROPERTIES), _ZE_LAYOUT.size)
        _check("zeDeviceGetProperties", library.zeDeviceGetProperties(device, properties))
        kind, flags, uuid, name = _ZE_LAYOUT.unpack(properties.raw)
        if kind != _ZE_GPU:
            continue
        found.append(
            {
                "name": name.split(b"\0")[0].decode(),
                "uuid": uuid.hex() if any(uuid) else "",
                "pci_address": _ze_pci_address(library, device),
                "is_integrated": bool(flags & _ZE_INTEGRATED),
                "entry": f"{parent}{index}",
            }
        )
        if depth:
            parts = _handles(library, "zeDeviceGetSubDevices", device)
            found += _ze_gpus(library, parts, f"{parent}{index}.", depth - 1)
    return found


def _ze_pci_address(library: ctypes.CDLL, device: ctypes.c_void_p) -> str:
    properties = ctypes.create_string_buffer(struct.pack("I", _ZE_PCI_PROPERTIES), _ZE_PCI_LAYOUT.size)
    extension = getattr(library, "zeDevicePciGetPropertiesExt", None)
    if extension is None or extension(device, properties):
        return ""
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*_ZE_PCI_LAYOUT.unpack(properties.raw))


def cuda(library: ctypes.CDLL) -> list[Found]:
    if (code := library.cuInit(0)) == _CUDA_NO_DEVICE:
        return []
    _check("cuInit", code)
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    _check("cuDeviceGetCount", library.cuDeviceGetCount(ctypes.byref(count)))
    found: list[Found] = []
    for index in range(count.value):
        _check("cuDeviceGet", library.cuDeviceGet(ctypes.byref(device), index))
        _check("cuDeviceGetUuid", library.cuDeviceGetUuid_v2(uuid, device))  # of an instance, not its GPU
        found.append({"name": "", "uuid": uuid.raw.hex()})
    return found


def xpurt(library: ctypes.CDLL) -> list[Found]:
    count = ctypes.c_int()
    _check("xpu_device_count", library.xpu_device_count(ctypes.byref(count)))
    return [{"name": "Kunlunxin XPU", "number": index, "entry": str(index)} for index in range(count.value)]


MARK = "device: "  # a runtime may print too

if __name__ == "__main__":
    lister = {"level_zero": level_zero, "cuda": cuda, "xpurt": xpurt}[sys.argv[1]]
    for found in lister(ctypes.CDLL(sys.argv[2])):
        print(f"\n{MARK}{json.dumps(found)}")
