"""An all-reduce whose answer is known, on the back end that a job would use.

Run as the ranks of any job (`dlaunch -m` this module), each rank prints its result on one line, and
publishes it for the program that launched the job. Importing this loads no NumPy or MPI.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Literal

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.frozen import dataclass
from dlaunch.store.errors import DlaunchError

if TYPE_CHECKING:
    from dlaunch.collectives.communicator import Communicator
    from dlaunch.launcher.health.host.device_all_reduce import Summing, Values

# Libraries choose their algorithm and their transport by size.
_COUNTS = (3, 1021, 1 << 18)
_SHOWN = 3


@dataclass(frozen=True)
class RankResult:
    rank: int
    host: str
    # "wrong": it returned other numbers. "error": it did not return any. "skip": it could not be tried.
    state: Literal["ok", "wrong", "error", "skip"]
    detail: str


def verify(timeout: float = 60.0) -> RankResult:
    """Every rank of the job calls this. It may hang or crash with the library, so it must be killable."""
    import dlaunch
    from dlaunch.collectives.errors import CommunicationError
    from dlaunch.collectives.group import group_of
    from dlaunch.launcher.health.host import device_all_reduce

    rank, host = int(os.environ.get("RANK", 0)), os.uname().nodename
    try:
        comm = dlaunch.init(timeout=timeout)
    except DlaunchError as error:
        lacks_mpi = type(error) is CommunicationError and "mpi4py.MPI" not in sys.modules
        return RankResult(rank, host, "skip" if lacks_mpi else "error", str(error))
    try:
        shares = group_of(comm).host.shares_memory
        wrong = _wrong_sums(comm, comm.all_reduce, "shared memory" if shares else "mpi")
        if shares:
            wrong = _wrong_sums(comm, _by_mpi, "mpi") or wrong
        if comm.device != "cpu":  # after wrong numbers too: the other ranks go on
            with device_all_reduce.summing(comm, timeout) as on_device:
                wrong = _wrong_sums(comm, on_device, comm.backend) or wrong
    except device_all_reduce.Unavailable as reason:
        if not wrong:
            return RankResult(rank, host, "skip", f"not tried in device memory: {reason}")
    except DlaunchError as error:
        return RankResult(rank, host, "error", str(error))
    if wrong:
        return RankResult(rank, host, "wrong", wrong)
    ranks, largest = formatting.count(comm.size, "rank"), formatting.size(4 * _COUNTS[-1])
    detail = f"right sums of up to {largest} on {ranks}, by {comm.backend} in {comm.device.kind} memory"
    detail += ", and over shared memory" * shares
    return RankResult(rank, host, "ok", detail)


def _by_mpi(values: Values) -> Values:
    from mpi4py import MPI

    from dlaunch import MPICommunicator

    sums = values.copy()
    MPICommunicator(MPI.COMM_WORLD).Allreduce(values, sums)
    return sums


def _wrong_sums(comm: Communicator, summed: Summing, backend: str) -> str:
    import numpy as np

    complaints = []
    for count in _COUNTS:
        mine, expected = _known_sum(count, comm.rank, comm.size)
        got = summed(mine)
        if len(places := np.flatnonzero(got != expected)):
            examples = [f"[{at}] is {got[at]:.9g}, not {expected[at]:.9g}" for at in places[:_SHOWN]]
            complaints.append(
                f"rank {comm.rank} got {len(places)} wrong of {count} float32 sums from {backend}: "
                + "; ".join(examples)
            )
    return complaints[0] if complaints else ""


def _known_sum(count: int, rank: int, size: int) -> tuple[Values, Values]:
    """A rank's share and the total. Small whole numbers: float32 adds them exactly, in any order."""
    import numpy as np

    pattern = np.arange(count, dtype=np.float32) % 61 + 1
    total = pattern * size + sum(other % 7 for other in range(size))
    return (pattern + rank % 7).astype(np.float32), total.astype(np.float32)


def main() -> None:
    from dlaunch.collectives.environment import JobEnvironment
    from dlaunch.launcher.rank_client import RankClient

    result = verify()
    print(f"\nall-reduce result: {(text := codec.dumps(result).decode())}", flush=True)
    if job := JobEnvironment.current():
        RankClient(job).publish(text)
    sys.exit(1 if result.state == "error" else 0)  # the other ranks may be waiting for this one


if __name__ == "__main__":
    main()
