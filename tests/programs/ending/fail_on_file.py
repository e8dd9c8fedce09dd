import os
import time

print("up")
while not (os.environ["RANK"] == "1" and os.path.exists("fail")):
    time.sleep(0.01)
raise SystemExit(7)
