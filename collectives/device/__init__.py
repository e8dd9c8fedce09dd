"""Devices of any vendor: which there are, and which is this rank's.

The agent and the fork server import this package, so importing it loads no driver, numpy or framework.
"""

from dlaunch.collectives.device.selection import bind_rank, library
from dlaunch.collectives.device.vendor import CPU, Device

__all__ = ["CPU", "Device", "bind_rank", "library"]
