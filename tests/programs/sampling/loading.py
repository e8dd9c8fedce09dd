"""A rank whose DataLoaders, of the framework in argv, wait in a function of their own until it is stopped."""

import ctypes
import itertools
import os
import sys
import time

if sys.argv[1] == "torch":
    from torch.utils.data import DataLoader, Dataset
else:
    from paddle.io import DataLoader, Dataset


def decode_fork():
    time.sleep(600)


def decode_spawn():
    time.sleep(600)


def decode_forkserver():
    time.sleep(600)


def decode_briefly():
    time.sleep(0.05)


class Items(Dataset):
    def __init__(self, decode):
        self.decode = decode

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.decode()
        return index


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE: only CAP_SYS_PTRACE may now attach
    print(f"pid={os.getpid()}", flush=True)
    stuck = [iter(DataLoader(Items(decode_fork), num_workers=2))]
    for method in sys.argv[2:]:
        items = Items(globals()[f"decode_{method}"])
        stuck.append(iter(DataLoader(items, num_workers=1, multiprocessing_context=method)))
    for epoch in itertools.count():
        list(DataLoader(Items(decode_briefly), num_workers=1))
        print(f"epoch {epoch}", flush=True)
