"""Prints a sum, and the MPI library that made it."""

from pathlib import Path

import numpy

import dlaunch

total = dlaunch.init().all_reduce(numpy.ones(1))
maps = Path("/proc/self/maps").read_text().splitlines()
print(total, *{line.split()[-1] for line in maps if "/libmpi." in line})
