import os
import signal
import time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    print("pid", os.getpid(), flush=True)
    time.sleep(600)
