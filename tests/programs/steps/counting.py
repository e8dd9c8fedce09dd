"""For programs that try many loops: what the rank's counter makes of each, in a forked child."""

import os
import sys
import traceback


def counted():
    module = sys.modules.get("_dlaunch_step_counter")
    return module and f"{module.counter.step} {module.counter.source}"


def each_in_a_child(loops):
    """Prints each loop's name and count. Those named on the command line, or all."""
    for loop in loops:
        if sys.argv[1:] and loop.__name__ not in sys.argv[1:]:
            continue
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            loop()
            print(f"{loop.__name__}: {counted()}", flush=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
