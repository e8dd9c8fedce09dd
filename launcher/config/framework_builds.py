"""Foresees that a program's framework cannot use the ranks' devices. Nothing of it is imported."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from dlaunch.collectives.device import cpu_notice
from dlaunch.collectives.device.inventory import VENDORS
from dlaunch.launcher.config.program import Program

_ON_TORCH = ("torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "deepspeed", "trl")
# For each framework: the packages that stand for it, and by maker, the entry of its `version` module that
# only a build for that maker fills in.
_FRAMEWORKS = {
    "torch": (_ON_TORCH, {"NVIDIA": "cuda", "AMD": "hip", "Intel": "xpu"}),
    "paddle": (("paddle",), {"NVIDIA": "cuda_version", "AMD": "hip_version", "Kunlunxin": "xpu_xre_version"}),
}


def search_path(program: Program) -> list[str]:
    if program.python == sys.executable:
        return program.search_path
    prefix = glob.escape(os.path.dirname(os.path.dirname(program.python)))
    return [*program.search_path[: -len(sys.path)], *glob.glob(f"{prefix}/lib/python*/site-packages")]


def notice(imports: Collection[str], path: Sequence[str], library: str) -> str:
    """Empty if any of the imported frameworks may use the devices that have this collective library."""
    maker = next(vendor.name for vendor in VENDORS if vendor.library == library)
    used = [name for name, (packages, _) in _FRAMEWORKS.items() if set(packages) & set(imports)]
    versions = [_version_without(name, maker, path) for name in used]
    if not used or not all(versions) or cpu_notice.OTHER_FRAMEWORKS & set(imports):
        return ""
    return cpu_notice.wrong_build(used[0], versions[0], maker).notice("--device cpu")


def _version_without(framework: str, maker: str, path: Sequence[str]) -> str:
    """The framework's version, if it is certainly not built for that maker."""
    entry, spec = _FRAMEWORKS[framework][1].get(maker), PathFinder.find_spec(framework, list(path))
    for name in ("version.py", "version/__init__.py") if entry and spec and spec.origin else ():
        with contextlib.suppress(OSError):
            text = (Path(str(spec and spec.origin)).parent / name).read_text(errors="replace")
            version = re.search(r"^(?:__version__|full_version) *= *'(.+)'", text, re.MULTILINE)
            if version and re.search(rf"^{entry}\b[^=\n]*= *(None|'False')$", text, re.MULTILINE):
                return version[1]
    return ""
