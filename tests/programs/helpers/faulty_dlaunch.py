"""dlaunch with a fault: `faulty_dlaunch.py OWNER.NAME ERROR ARGS...` makes NAME raise that error."""

import pkgutil
import sys

from dlaunch.launcher.cli import main
from dlaunch.store import StoreError

owner, _, name = sys.argv.pop(1).rpartition(".")
error = {"store": StoreError("the store is full"), "bug": KeyError("planted")}[sys.argv.pop(1)]


def fail(*arguments, **named):
    raise error


setattr(pkgutil.resolve_name(f"dlaunch.launcher.{owner}"), name, fail)
main()
