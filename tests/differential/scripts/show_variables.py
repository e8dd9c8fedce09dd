"""The host, the folder, and the variables that the arguments name."""

import os
import sys

words = [os.uname().nodename, os.path.basename(os.getcwd()), *(os.getenv(name, "-") for name in sys.argv[1:])]
os.write(1, f"result: {' '.join(words)}\n".encode())
