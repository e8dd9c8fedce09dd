import signal
import subprocess
import time

import dlaunch


def work():
    subprocess.Popen(["sleep", "60"], start_new_session=True)
    print("running")
    time.sleep(60)


signal.signal(signal.SIGINT, signal.default_int_handler)
dlaunch.launch(work, 2)
