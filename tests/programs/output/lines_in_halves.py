import os
import time

rank = os.environ["RANK"].encode()
for line in range(20):
    for fd in (1, 2):
        os.write(fd, b"fd%d rank" % fd + rank)
        time.sleep(0.1 if line == 3 else 0.001)
        os.write(fd, b" line%d\n" % line)
