"""Probes each [address, timeout] on standard input, and prints the link."""

import dataclasses
import json
import sys

from dlaunch.launcher.health.links.prober import probe

for line in sys.stdin:
    address, timeout = json.loads(line)
    link = probe("a", "b", tuple(address), "secret", timeout=timeout)
    print(json.dumps(dataclasses.asdict(link)), flush=True)
