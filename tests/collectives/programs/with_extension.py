"""Runs a program on another build of the C extension: with_extension.py BUILD PROGRAM ARGUMENT..."""

import importlib.util
import os
import runpy
import sys

name = "dlaunch.collectives.engines.shm.native"
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
sys.modules[name] = importlib.util.module_from_spec(spec)
del sys.argv[:2]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0])
assert sys.modules["dlaunch.collectives.engines.shm.engine"].native is sys.modules[name]
