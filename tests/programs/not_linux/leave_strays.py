"""Each stray can be found in one way only: by a variable, its session, its parent, or having been seen."""

import os
import signal
import subprocess
import sys
import time


def stray(how, shell, **options):
    shell = subprocess.Popen(["/bin/sh", "-c", shell], stdout=subprocess.PIPE, **options)
    print(f"{how} pid={int(shell.stdout.readline())}", flush=True)
    return shell


orphan = "/bin/sleep 100 & echo $!"
if os.environ["RANK"] == "0":
    stray("marked", orphan, start_new_session=True).wait()
    stray("in session", orphan, env={}).wait()
    stray("child", "echo $$; exec /bin/sleep 100", env={}, start_new_session=True)
    if "seen" in sys.argv:
        stray("seen", orphan + "; /bin/sleep 2", env={}, start_new_session=True).wait()
else:
    signal.signal(signal.SIGUSR1, lambda *_: int("a bad batch"))
print(f"ready pid={os.getpid()} parent={os.getppid()}", flush=True)
time.sleep(100)
