"""With this folder on PYTHONPATH, torch's and Paddle's native cores have devices. See ../stand_ins.py."""

import importlib
import importlib.machinery
import os
import sys

BUILD = os.environ.get("STAND_IN_BUILD")
# Once a module is loaded: our module and function that complete it, and the builds in which they do.
_PATCHES = {
    "torch._C": ("torch_core", "add_devices", ("gpu", "rocm", "intel")),
    "torch.version": ("torch_rocm", "load_hip", ("rocm",)),
    "torch": ("torch_tensors", "place_tensors", ("gpu", "rocm", "intel")),
    "paddle.base.libpaddle": ("paddle_core", "add_devices", ("gpu", "kunlunxin")),
}


class _Patcher:
    def find_spec(self, name, path, target=None):
        patcher, function, builds = _PATCHES.get(name, ("", "", ()))
        if BUILD not in builds or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            getattr(importlib.import_module(f"stand_in_cores.{patcher}"), function)(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Patcher())
if packages := os.environ.get("STAND_IN_PACKAGES"):
    sys.path.append(packages)
