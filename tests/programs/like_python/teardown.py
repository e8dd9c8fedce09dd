import atexit
import sys
import threading
import time


class Last:
    def __del__(self):
        print("collected")


last = Last()
atexit.register(print, "atexit")
threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
sys.exit(3)
