import os
import sys

import tqdm

with tqdm.tqdm(total=2, mininterval=0, disable=os.environ["RANK"] != "0") as bar:
    bar.update()
    sys.stdin.read()
    bar.update()
