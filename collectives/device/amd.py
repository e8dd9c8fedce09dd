"""AMD's GPUs: listed from the kernel's KFD topology as ROCm lists them, and driven by the framework's HIP."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dlaunch.collectives.device.vendor import Accelerator, DeviceError, Vendor, unique_match
from dlaunch.collectives.environment import read_kernel_file

KFD = "/sys/class/kfd/kfd"
PCI = "/sys/bus/pci/devices"
_NODES = f"{KFD}/topology/nodes"
_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
# The graphics that are built into Ryzen processors. The topology has no flag for them.
_INTEGRATED = re.compile(r"gfx(700|801|810|90[29c]|1013|103[3567]|1103|115.)")
_VGA_CLASS = "0x0300"  # a Radeon. An Instinct has no display.
# In site-packages: torch's build, AMD's own wheels, and JAX's, CuPy's and Paddle's builds.
_ROCM_BUILDS = (
    *("torch/lib/libtorch_hip.so", "_rocm_sdk_core*", "jax_rocm*", "cupy_rocm*", "amd_cupy*"),
    *("paddlepaddle_rocm*", "paddlepaddle_dcu*"),
)


class Amd(Vendor):
    name, kind, library, masks = "AMD", "gpu", "rccl", (_ROCR, _HIP, _CUDA)

    def visible(self, env: Mapping[str, str]) -> list[Accelerator]:
        masks, nodes = self.masks_in_force(env), _topology()
        if not nodes or "" in masks.values():
            return []
        # Linux shows every Ryzen and Radeon here, though most have no ROCm and never compute.
        if not (_ROCR in env or _HIP in env or _has_rocm_build(env)):
            if all(node.is_integrated for node in nodes):
                return []
            if all(node.is_integrated or _is_graphics_card(node) for node in nodes):
                raise DeviceError(
                    f"AMD's graphics cards count only with a ROCm build of a framework, or with {_HIP} set"
                )
        _check_access(nodes)
        shown = _shown(nodes, masks)
        if not masks:  # HIP numbers an integrated GPU like any other, so only the last can be left out
            while shown[-1].is_integrated and not shown[0].is_integrated:
                shown.pop()
        return shown

    def comes_first(self, env: Mapping[str, str]) -> bool:
        return os.path.isdir(_NODES) and _has_rocm_build(env)

    def masks_in_force(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: env[name] for name in (_ROCR, _HIP if _HIP in env else _CUDA) if name in env}

    def showing(self, devices: Sequence[Accelerator], env: Mapping[str, str]) -> dict[str, str]:
        # Beside ROCr's mask, torch counts by HIP's and not by CUDA's. Scripts read CUDA's, so it must agree.
        return dict.fromkeys((_HIP, _CUDA) if _CUDA in env else (_HIP,), ",".join(d.entry for d in devices))

    def select(self, index: int) -> None:
        call_runtime("hipSetDevice", index)

    def synchronize(self, index: int) -> None:
        before = ctypes.c_int()
        call_runtime("hipGetDevice", ctypes.byref(before))
        self.select(index)
        try:
            call_runtime("hipDeviceSynchronize")
        finally:
            self.select(before.value)


def figure(gpu: Accelerator, name: str) -> int | None:
    """One of the driver's numbers, such as gpu_busy_percent. A partition has its whole card's."""
    text = read_kernel_file(PCI, gpu.pci_address, name)
    return int(text) if text.isdecimal() else None


def memory_by_process(gpu: Accelerator) -> dict[int, int]:
    """In bytes, by the pid that the host knows."""
    file = f"vram_{read_kernel_file(_NODES, str(gpu.number), 'gpu_id')}"
    held = {pid: read_kernel_file(KFD, "proc", str(pid), file) for pid in _numbered(f"{KFD}/proc")}
    return {pid: int(text) for pid, text in held.items() if text.isdecimal() and int(text)}


def _numbered(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []


def _topology() -> list[Accelerator]:
    """A node is a GPU or a partition. ROCm skips CPUs, and what a container or control group hides."""
    nodes = []
    for number in _numbered(_NODES):
        text = read_kernel_file(_NODES, str(number), "properties")
        facts = {name: int(value) for name, value in re.findall(r"^(\w+) ([0-9]+)$", text, re.MULTILINE)}
        render_node = f"/dev/dri/renderD{facts.get('drm_render_minor', 0)}"
        if not facts.get("simd_count") or _refusal(render_node) in (errno.ENOENT, errno.EPERM):
            continue
        version, address = facts.get("gfx_target_version", 0), _pci_address(facts)
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else "GPU"
        uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else ""
        name, is_integrated = (
            read_kernel_file(PCI, address, "product_name"),
            bool(_INTEGRATED.fullmatch(target)),
        )
        nodes.append(Accelerator(name or f"AMD {target}", uuid, address, render_node, number, is_integrated))
    return nodes


def _pci_address(facts: Mapping[str, int]) -> str:
    place = facts.get("location_id", 0)
    slot = f"{facts.get('domain', 0):04x}:{place >> 8 & 0xFF:02x}:{place >> 3 & 0x1F:02x}"
    # A partition has its number where the function would stand.
    return f"{slot}.{place & 7 if os.path.exists(f'{PCI}/{slot}.{place & 7}') else 0}"


def _refusal(path: str) -> int | None:
    """Why it cannot be opened. Opening wakes a sleeping GPU, so that is tried only to learn the reason."""
    try:
        if not os.access(path, os.R_OK | os.W_OK):
            os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return error.errno
    return None


def _check_access(nodes: Sequence[Accelerator]) -> None:
    """ROCm does not start if one of these is closed to it, whatever the masks."""
    for path in ("/dev/kfd", *(node.handle for node in nodes)):
        if (reason := _refusal(path)) is None:
            continue
        fix = "a container needs --device /dev/kfd --device /dev/dri"
        if reason == errno.EACCES:
            fix = f"join its group (sudo usermod -aG $(stat -c %G {path}) $USER), and log in again"
        raise DeviceError(f"AMD's GPUs need {path}: {os.strerror(reason)}; {fix}")


def _is_graphics_card(gpu: Accelerator) -> bool:
    return read_kernel_file(PCI, gpu.pci_address, "class").startswith(_VGA_CLASS)


def _has_rocm_build(env: Mapping[str, str]) -> bool:
    import glob

    folders = filter(None, (*env.get("PYTHONPATH", "").split(os.pathsep), *sys.path))
    return any(glob.glob(build, root_dir=folder) for folder in folders for build in _ROCM_BUILDS)


def _shown(nodes: Sequence[Accelerator], masks: Mapping[str, str]) -> list[Accelerator]:
    """ROCr applies its mask, and HIP then numbers what is left."""
    if _ROCR in masks:
        nodes = [nodes[place] for place in _apply_rocr_mask(masks[_ROCR], [node.uuid for node in nodes])]
    nodes = [replace(node, entry=str(place)) for place, node in enumerate(nodes)]
    name = _HIP if _HIP in masks else _CUDA
    if name not in masks:
        return nodes
    shown = [nodes[place] for place in _apply_hip_mask(masks[name], [node.uuid for node in nodes])]
    if nodes and not shown and masks[name] == masks.get(_ROCR):
        raise DeviceError(
            f"{name} numbers the GPUs that {_ROCR} leaves, from 0, so unset {name}. "
            "Slurm sets both unless gres.conf has Flags=amd_gpu_env"
        )
    return shown


def _apply_rocr_mask(mask: str, uuids: Sequence[str]) -> list[int]:
    """Indices and unique prefixes of UUIDs, up to the first that is invalid or repeated."""
    shown: list[int] = []
    for entry in (entry.strip().lower() for entry in mask.split(",")):
        if number := re.fullmatch(r"\+?(?:0x([0-9a-f]{1,8})|(0[0-7]{0,9})|([1-9][0-9]{0,8}))", entry):
            place = int(number[1], 16) if number[1] else int(number[0], 8 if number[2] else 10)  # as strtol
        elif (match := unique_match(entry, uuids)) is not None:
            place = match
        else:
            break
        if place >= len(uuids) or place in shown:
            break
        shown.append(place)
    return shown


def _apply_hip_mask(mask: str, uuids: Sequence[str]) -> list[int]:
    """Plain indices and prefixes of UUIDs, up to the first that is invalid. A repeated one is passed over."""
    shown: list[int] = []
    for entry in re.sub(r'^ *"(.*)" *$', r"\1", mask).split(","):
        matches = [
            place
            for place, uuid in enumerate(uuids)
            if entry == str(place) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if not matches:
            break
        shown.append(matches[0])
    return list(dict.fromkeys(shown))


def _loaded_runtime() -> ctypes.CDLL | None:
    """Wheels and /opt/rocm each have a HIP, with a current device of its own. So we never load one."""
    if hasattr(everything := ctypes.CDLL(None), "hipSetDevice"):  # torch's is global, and wins over others
        return everything
    mapped = re.search(r" (/.*/libamdhip64[^/\s]*)$", read_kernel_file("/proc/self/maps"), re.MULTILINE)
    return ctypes.CDLL(mapped[1], os.RTLD_NOLOAD) if mapped else None


def call_runtime(function: str, *arguments: object) -> None:
    """Does nothing until a framework or RCCL has loaded HIP: no work can be on the GPU before."""
    if (hip := _loaded_runtime()) and (code := hip[function](*arguments)):
        hip.hipGetErrorString.restype = ctypes.c_char_p
        text = hip.hipGetErrorString(code).decode(errors="replace")
        raise DeviceError(
            f"HIP's {function} failed: {text} ({code}); see what rocminfo says, or set DEVICE=cpu"
        )


AMD = Amd()
