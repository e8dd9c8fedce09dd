"""The script of each rank. Until it has the caller's `sys.path`, it may not find dlaunch."""

import json
import sys

if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        request = json.load(file)
    sys.path[:], sys.argv[:] = request["path"], request["argv"]
    if sys.argv and sys.argv[0].endswith(".py"):  # `ps` shows the caller's script in place of this one
        sys.modules["_dlaunch_child.title"].show_rank(sys.argv)

    from dlaunch.launcher.api.rank import run_call

    run_call(file.name)
