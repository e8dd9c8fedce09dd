import os
import threading
import time

from dlaunch.launcher.child.system.portable import MainThreadPulse


def look():
    while pulse.has_beaten():  # until the main thread is in its call
        time.sleep(0.05)
    os.write(writer, b"!")


pulse, (reader, writer) = MainThreadPulse(), os.pipe()
threading.Thread(target=look).start()
os.read(reader, 1)
while not pulse.has_beaten():
    time.sleep(0.01)
print("still, then moving")
