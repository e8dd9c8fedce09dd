"""Compares where a bound rank runs and allocates with the kernel's word on its device.

numa_place.py ASKED ALLOWED_CPU...

ASKED for the device's PCI address is "torch" or "dlaunch". Only torch's answer can show that dlaunch has
taken one device for another.
"""

import contextlib
import mmap
import os
import re
import sys
from pathlib import Path

import dlaunch
from dlaunch.collectives.device import selection
from dlaunch.launcher.binding.topology import parse_list


def pci_address(index):
    if sys.argv[1] == "torch":
        import torch

        card = torch.cuda.get_device_properties(index)
        with contextlib.suppress(AttributeError):  # an older torch
            return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    return selection.inventory().devices[index].pci_address


def cpus_of(node):
    path = Path(f"/sys/devices/system/node/node{node}/cpulist")
    return parse_list(path.read_text()) if path.exists() else set()


def nodes_of_new_memory():
    with mmap.mmap(-1, 1 << 24) as memory:  # shared, so it has a line of its own
        memory.write(bytes(len(memory)))
        lines = Path("/proc/self/numa_maps").read_text().splitlines()
    line = next(line for line in lines if "/dev/zero" in line and f"={(1 << 24) // mmap.PAGESIZE} " in line)
    return {int(node) for node in re.findall(r" N(\d+)=", line)}


own = os.sched_getaffinity(0)
address = pci_address(dlaunch.device.current().index)
path = Path("/sys/bus/pci/devices", address, "numa_node")
node = int(path.read_text()) if address and path.exists() else -1
allowed = set(map(int, sys.argv[2:]))
if not cpus_of(node) & allowed:
    node = -1
elif not own <= cpus_of(node):
    sys.exit(f"its device {address} is on NUMA node {node}, but it may run on CPUs {sorted(own)}")
elif (nodes := nodes_of_new_memory()) != {node}:
    sys.exit(f"its device {address} is on NUMA node {node}, but its memory comes from {sorted(nodes)}")
print(f"device {address} is on NUMA node {node}")
