"""What these programs share: a rank that kills itself once, and a line with each rank's result."""

import hashlib
import json
import os
import signal

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# The step in which the last rank dies, for each attempt.
KILLS = json.loads(os.environ.get("KILLS", "[]"))


def maybe_die(step):
    if KILLS[ATTEMPT : ATTEMPT + 1] == [step] and int(os.environ["WORLD_SIZE"]) == RANK + 1:
        os.kill(os.getpid(), signal.SIGKILL)


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def report(**result):
    print(json.dumps({"rank": RANK, "attempt": ATTEMPT, **result}), flush=True)
