from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from numpy import dtype
from numpy.typing import NDArray

MAX_RANKS: int  # on a host
HOST_BUFFERS: int  # that follow the ranks' parts in a segment of a group on several hosts
NETWORK_TAGS: int
# Outcomes. Any other that `raise_error` gets is a disagreement.
FAILED: int  # with MPI's error code
ABORTED: int  # with the mark
BUSY: int
# Kinds of call. Any other is an all-gather.
BARRIER: int
ALL_REDUCE: int
REDUCE_SCATTER: int
BROADCAST: int
REDUCE: int
EXCHANGE: int
KEY: int  # compares `key`, and returns False where the others raise a disagreement

def offset(rank: int, buffer_bytes: int, /) -> int:
    """Where a rank's part of the segment begins. For the host's size, where the last ends."""

def max_hosts(buffer_bytes: int, /) -> int: ...
def reductions() -> list[tuple[str, str]]:
    """Each dtype and op. A reduction is named by its place here."""

def find_mismatches(
    ndarray: type, shapes: list[tuple[int, ...]], dtypes: list[dtype[Any]], arrays: Sequence[object], /
) -> list[int]:
    """The indices in a list of all but packed, writable ndarrays of these shapes and these very dtypes."""

def transfer(arrays: Sequence[NDArray[Any]], flat: NDArray[Any], itemsize: int, inwards: bool, /) -> None:
    """Copy a tuple of packed arrays into a flat one of their dtype, or back."""

class Segment:
    """Every collective releases the GIL. `send` and `recv` are addresses."""

    has_queue: bool  # calls wait for their turn, so `try_all_reduce` declines

    def __new__(
        cls,
        fd: int,  # -1 for private memory
        start: int,  # in the file, which is zero from there
        rank: int,  # on this host
        size: int,
        buffer_bytes: int,
        cores: int,
        fast_paths: dict[str, dict[dtype[Any], int]],
        idle: Callable[[Segment], bool],  # called between sleeps; true asks to be called again soon
        raise_error: Callable[[int, int, int, int, int, int], NoReturn],
        network: tuple[object, ...] | None,  # on several hosts: see two_level.py
        /,
    ) -> Segment: ...
    def agree(self, kind: int, key: int = 0, /) -> bool: ...
    def abort(self, rank: int, /) -> None: ...
    def aborted_by(self) -> int:
        """-1 if nobody has."""

    def all_reduce(self, send: int, recv: int, nbytes: int, reduction: int, /) -> None: ...
    def try_all_reduce(self, x: NDArray[Any], out: NDArray[Any], op: str) -> bool: ...
    def reduce(self, send: int, recv: int, nbytes: int, reduction: int, root: int, /) -> None: ...
    def reduce_scatter(
        self, send: int, recv: int, counts: Sequence[int], itemsize: int, reduction: int, /
    ) -> None: ...
    def all_gather(self, send: int, recv: int, counts: Sequence[int], itemsize: int, /) -> None: ...
    def broadcast(self, send: int, recv: int, nbytes: int, root: int, /) -> None: ...
    def exchange(self, sends: list[tuple[int, int]], recvs: list[tuple[int, int]], /) -> None:
        """Among this host's ranks, for each of which the lists have an address and a length."""
