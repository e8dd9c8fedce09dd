import os  # noqa: F401 (later cells use both)

import dlaunch  # noqa: F401

base = 7


def work(x):
    print("hello")
    return base // x
