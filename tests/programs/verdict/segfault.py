"""Crashes after importing the module argv[1]."""

import ctypes
import importlib
import sys


def load():
    ctypes.string_at(0)


importlib.import_module(sys.argv[1])
load()
