"""Says what it runs and reads, keeps a count in a relative file, and ends as a file tells it to."""

import json
import os
import sys
import time

import version

rank, orders = os.environ["RANK"], os.environ["ORDERS"]
with open(f"starts-{rank}", "a+") as file:
    file.write("x")
    file.seek(0)
    starts = len(file.read())
with open(sys.argv[1].partition("=")[2]) as config:
    facts = {"version": version.NUMBER, "config": config.read(), "starts": starts, "cwd": os.getcwd()}
if rank == "0":
    with open("notes.txt", "a") as notes:
        notes.write("the job's\n")
print(json.dumps({**facts, "host": os.uname().nodename, "agent": os.getppid()}))
while not os.path.exists(f"{orders}/end"):
    time.sleep(0.02)
