"""A framework's version, its library of collectives, and whether it can use a device: probe.py NAME DEVICE"""

import contextlib
import importlib
import json
import sys

import dlaunch
from dlaunch.collectives.device import Device, frameworks, selection
from dlaunch.collectives.engines.ccl.library import load_ccl

name, device = sys.argv[1], Device(sys.argv[2])
version, library, is_usable = importlib.import_module(name).__version__, "", True
if device != "cpu":
    views = frameworks.loaded(selection.vendor_of(device), device)
    if is_usable := any(type(view).__name__.lower() == name for view in views):
        with contextlib.suppress(dlaunch.DlaunchError):  # the checks that need it will say so
            library = load_ccl(selection.library(device)).title
print("found", json.dumps([version, library, is_usable]))
