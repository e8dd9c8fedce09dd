"""Fails on one host; or, given "rank", in rank 1 wherever it runs, until the third restart."""

import os
import sys

by_rank = os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] != "3"
if by_rank if "rank" in sys.argv else os.uname().nodename == "node1":
    raise OSError("/data is not mounted")
print(f"restart {os.environ['TORCHELASTIC_RESTART_COUNT']} ran on {os.uname().nodename};")
