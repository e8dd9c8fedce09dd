"""What there is to check: the devices, and the frameworks that can use them."""

from __future__ import annotations

import importlib.util
import json
import platform
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dlaunch
from dlaunch.collectives.device import nvidia, selection

RANKS = Path(__file__).with_name("ranks")
FRAMEWORKS = {"torch": "torch", "paddle": "Paddle", "cupy": "CuPy"}
KERNEL_MODULES = {"AMD": "amdgpu", "Kunlunxin": "kunlun"}


class Framework(NamedTuple):
    version: str = ""
    library: str = ""  # of collectives, with its version
    lacks: str = ""  # why it is of no use here
    fault: str = ""  # what it printed, if it is installed but broken


class Machine:
    def __init__(self, on_cpu: bool, ranks: int | None, seconds: float) -> None:
        """`seconds` is how long a framework may take to load."""
        self.kind, self.vendor, self.devices = "cpu", "", []
        if not on_cpu:
            if not dlaunch.device.count():
                found = selection.inventory()
                reason = "DEVICE=cpu hides the accelerators" if found.devices else found.summary()
                sys.exit(f"{reason}, so nothing was checked; --device cpu checks host tensors")
            found = selection.inventory()
            self.kind, self.vendor = found.vendor.kind, found.vendor.name
            self.devices = [device.name for device in found.devices]
        self.ranks = ranks or max(len(self.devices), 2)
        with ThreadPoolExecutor() as pool:
            self.frameworks = dict(pool.map(lambda name: (name, self._probe(name, seconds)), FRAMEWORKS))
        self.driver = self._driver()

    def __str__(self) -> str:
        return self.describe(self.ranks)

    def describe(self, ranks: int) -> str:
        who = f"{ranks} rank{'s' * (ranks > 1)}"
        if not self.devices:
            return f"{who} on the CPU"
        names = " and ".join(f"{count} {name}" for name, count in Counter(self.devices[:ranks]).items())
        return f"{who} {'sharing' if ranks > len(self.devices) else 'on'} {names}, {self.driver}"

    def _probe(self, name: str, seconds: float) -> Framework:
        """In a process of its own, as each job has only one framework."""
        if not importlib.util.find_spec(name):
            return Framework(lacks=f"{FRAMEWORKS[name]} is not installed")
        if name == "cupy" and not self.devices:
            return Framework(lacks="CuPy has no host arrays")
        command = [sys.executable, RANKS / "probe.py", name, f"{self.kind}:0" if self.devices else "cpu"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
        except subprocess.TimeoutExpired:
            return Framework(fault=f"it was still loading after {seconds:.0f} s")
        if done.returncode:
            return Framework(fault=done.stderr.strip() or f"it ended with status {done.returncode}")
        version, library, is_usable = json.loads(done.stdout.rpartition("found ")[2].partition("\n")[0])
        lacks = "" if is_usable else f"{FRAMEWORKS[name]} {version} cannot use {self.vendor}'s devices here"
        return Framework(version, library, lacks)

    def _driver(self) -> str:
        if self.vendor == nvidia.NVIDIA.name:
            with nvidia.management() as nvml:
                if version := nvidia.ask(nvml, "SystemGetDriverVersion"):
                    return f"driver {version}"
        if module := KERNEL_MODULES.get(self.vendor):
            path = Path("/sys/module", module, "version")  # which one that came with the kernel lacks
            if path.exists():
                return f"driver {path.read_text().strip()}"
        return f"Linux {platform.release()}"
