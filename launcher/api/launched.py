"""The script of each rank. Until it has the caller's `sys.path`, it may not find dlaunch."""

import json
import sys

if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        request = json.load(file)
    sys.path[:], sys.argv[:] = request["path"], request["argv"]

    from dlaunch.launcher.api.rank import run_call

    run_call(file.name)
