"""Rank 1 fails in the way that argv[1] names, while the others sleep."""

import atexit
import os
import signal
import sys
import threading
import time

if os.environ["RANK"] == "1":
    match sys.argv[1]:
        case "exception":
            raise ValueError("bad batch")
        case "status":
            sys.exit(int(sys.argv[2]))
        case "message":
            sys.exit("no data")
        case "no-teardown":
            os._exit(9)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stuck-at-exit":
            atexit.register(time.sleep, 600)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            raise KeyError(1)
        case "thread-left":
            threading.Thread(target=time.sleep, args=[600]).start()
            sys.exit(4)
time.sleep(600)
