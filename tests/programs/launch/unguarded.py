import os

import dlaunch


def work():
    return os.environ["RANK"]


print(__name__, dlaunch.launch(work, 2))
