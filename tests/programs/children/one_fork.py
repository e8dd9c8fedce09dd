import os
import sys

import dlaunch

comm = dlaunch.init()
if (child := os.fork()) == 0:
    sys.exit(5)
statuses = comm.all_gather_object(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
os.write(1, f"statuses {statuses}\n".encode())
