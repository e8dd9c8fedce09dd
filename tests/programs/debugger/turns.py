"""Ranks 1 and 2 stop, as scripts do that silence all ranks but the first. Rank 0 prints when told to."""

import builtins
import os
import pdb
import time

rank = int(os.environ["RANK"])
answer = 41 + rank
if rank == 0:
    while not os.path.exists("speak"):
        time.sleep(0.01)
    print("meanwhile")
    open("spoken", "w").close()
else:
    say, builtins.print = print, lambda *_, **__: None
    breakpoint() if rank == 1 else pdb.set_trace()
    say("stepped", answer)
    say("done", answer)
