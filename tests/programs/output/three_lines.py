import os
import sys

print("out", os.environ["RANK"])
print("loss", os.environ["RANK"])
print("err", os.environ["RANK"], file=sys.stderr)
