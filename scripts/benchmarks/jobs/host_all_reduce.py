"""A rank that times float32 all-reduces in turn, and prints seconds a call: host_all_reduce.py CONTENDER...

It also runs in Open MPI's environment, which has only NumPy and mpi4py.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SIZES = (8, 64 << 10, 1 << 20, 16 << 20)
ROUNDS = 7
ROUND_SECONDS = 0.03
WARM_CALLS = 2500  # dlaunch looks at a rank's first collectives, to find its steps


class Contender(NamedTuple):
    rank: int
    size: int
    repeat: Callable[[Any, Any, int], None]  # that many all-reduces of x, the last into y


def mpi4py() -> Contender:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def repeat(x: Any, y: Any, calls: int) -> None:
        for _ in range(calls):
            comm.Allreduce(x, y)

    return Contender(comm.rank, comm.size, repeat)


def dlaunch() -> Contender:
    from dlaunch import init

    comm = init()

    def repeat(x: Any, y: Any, calls: int) -> None:
        for _ in range(calls):
            comm.all_reduce(x, out=y)

    return Contender(comm.rank, comm.size, repeat)


def dlaunch_on_mpi() -> Contender:
    sys.modules["dlaunch.collectives.engines.shm.native"] = None  # type: ignore[assignment]
    return dlaunch()


def summed(contender: Contender, value: float) -> float:
    result = np.empty(1, np.float32)
    contender.repeat(np.full(1, value, np.float32), result, 1)
    return float(result[0])


def seconds_a_call(contender: Contender, x: Any, y: Any, calls: int) -> float:
    """The same on every rank: their mean. All start and end within one call of each other."""
    summed(contender, 0)
    start = time.perf_counter()
    contender.repeat(x, y, calls)
    return summed(contender, time.perf_counter() - start) / contender.size / calls


def measure(contenders: dict[str, Contender], nbytes: int) -> dict[str, float]:
    rank, size, _ = next(iter(contenders.values()))
    x, y = np.full(nbytes // 4, rank + 1, np.float32), np.zeros(nbytes // 4, np.float32)
    calls = {}
    for name, contender in contenders.items():
        y[:] = 0
        contender.repeat(x, y, 2)
        if (y != size * (size + 1) // 2).any():
            sys.exit(f"{name} got a wrong sum of {nbytes} bytes")
        calls[name] = 3
        for _ in range(2):
            calls[name] = max(3, int(ROUND_SECONDS / seconds_a_call(contender, x, y, calls[name])))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name in sorted(contenders, reverse=turn % 2 == 0):
            samples[name].append(seconds_a_call(contenders[name], x, y, calls[name]))
    return {name: statistics.median(got) for name, got in samples.items()}


if __name__ == "__main__":
    chosen = {name: globals()[name]() for name in sys.argv[1:]}
    for each in chosen.values():
        each.repeat(np.zeros(1, np.float32), np.zeros(1, np.float32), WARM_CALLS)
    results = {nbytes: measure(chosen, nbytes) for nbytes in SIZES}
    if next(iter(chosen.values())).rank == 0:
        print(f"seconds {json.dumps(results)}")
