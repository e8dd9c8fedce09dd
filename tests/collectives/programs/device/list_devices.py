"""Prints the devices that are visible under each of the changes to the environment in argv[1]."""

import json
import os
import sys

from dlaunch.collectives.device.inventory import take_inventory

answers = []
for changes in json.loads(sys.argv[1]):
    os.environ.update({name: value for name, value in changes.items() if name.startswith("STAND_IN")})
    found = take_inventory({**os.environ, **changes})
    answers.append([[one.uuid or one.name for one in found.devices], found.summary()])
assert "numpy" not in sys.modules
print(json.dumps(answers))
