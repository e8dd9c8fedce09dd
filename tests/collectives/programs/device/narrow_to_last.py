"""Prints the mask for the last visible device, once it has seen that and the mask for none work."""

import json
import os

from dlaunch.collectives.device.inventory import take_inventory

found = take_inventory(os.environ)
for chosen in ((), found.devices[-1:]):
    mask = found.vendor.showing(chosen, os.environ)
    left = take_inventory({**os.environ, **mask}).devices
    assert left == chosen and all(one.pci_address for one in left), (mask, left)
print(json.dumps(mask))
