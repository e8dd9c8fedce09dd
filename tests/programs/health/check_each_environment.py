"""MODULE.FUNCTION CASES: prints the result of that check for each (setting, variables)."""

import importlib
import json
import os
import sys

from dlaunch.launcher.health.host import Setting

module, function = sys.argv[1].split(".")
check = getattr(importlib.import_module("dlaunch.launcher.health.host." + module), function)
for setting, variables in json.loads(sys.argv[2]):
    os.environ.update(variables)
    print(json.dumps(vars(check(Setting(**setting)))))
    for name in variables:
        del os.environ[name]
