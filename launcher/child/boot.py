"""`python boot.py ROLE ...` runs ROLE.main() from this folder, without importing dlaunch."""

import os
import sys

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    # Python put this folder first on the path, where the script's own belongs.
    if sys.path and os.path.realpath(sys.path[0]) == os.path.realpath(folder):
        del sys.path[0]
    package = sys.modules["_dlaunch_child"] = type(sys)("_dlaunch_child")
    package.__path__ = [folder]
    origins = __import__("_dlaunch_child.origins", fromlist=["*"])
    origins.note_start()
    with origins.StandardFirst():
        role = __import__(f"_dlaunch_child.{sys.argv[1]}", fromlist=["main"])
    role.main(sys.argv[2:])
