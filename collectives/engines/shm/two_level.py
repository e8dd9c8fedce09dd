"""The host engine of a group on several hosts: shared memory within each, and MPI between their leaders."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from typing import NamedTuple

from mpi4py import MPI

from dlaunch.collectives.arrays.buffer import Buffer
from dlaunch.collectives.engines.mpi import FIRST_FREE_TAG, FIRST_LEADER_TAG, MPIEngine
from dlaunch.collectives.engines.shm import native
from dlaunch.collectives.engines.shm.engine import Memory, ShmEngine

assert FIRST_LEADER_TAG + native.NETWORK_TAGS <= FIRST_FREE_TAG


class _Network(NamedTuple):
    """A leader calls MPI from C, so that a collective goes on while another thread holds the GIL."""

    hosts: list[int]  # each rank's, numbered from 0
    rank: int
    isend: int
    irecv: int
    test: int
    cancel: int
    comm: int
    byte: int
    has_int_handles: bool
    first_tag: int
    epoch: int


class TwoLevelEngine(ShmEngine):
    shares_memory = False

    def __init__(self, mpi: MPIEngine, job_rank: int, memory: Memory, hosts: list[int]) -> None:
        network = _Network(
            hosts,
            mpi.rank,
            isend=_address_of("MPI_Isend"),
            irecv=_address_of("MPI_Irecv"),
            test=_address_of("MPI_Test"),
            cancel=_address_of("MPI_Cancel"),
            comm=mpi.comm.handle,
            byte=MPI.BYTE.handle,
            has_int_handles=MPI._sizeof(MPI.Comm) == ctypes.sizeof(ctypes.c_int),
            first_tag=FIRST_LEADER_TAG,
            epoch=mpi.requests.epoch,
        )
        super().__init__(mpi, job_rank, memory, network)
        self._hosts, self._own_host = hosts, hosts[mpi.rank]
        self._local_ranks = [rank for rank, host in enumerate(hosts) if host == self._own_host]
        count = max(hosts) + 1
        self.transport = f"shared memory within {count} hosts" if count < mpi.size else ""

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        """A leader would save no bytes here, so each rank sends its own to other hosts."""
        self._in_turn().agree(native.EXCHANGE)  # a rank in MPI could not be told that the others are not
        self._exchange_among(self._local_ranks, sends, recvs)
        self._mpi.exchange(self._remote(sends), self._remote(recvs))

    def _remote(self, buffers: Mapping[int, Buffer]) -> dict[int, Buffer]:
        return {peer: buffer for peer, buffer in buffers.items() if self._hosts[peer] != self._own_host}


@functools.cache
def _address_of(function: str) -> int:
    return ctypes.cast(ctypes.CDLL(MPI.__file__)[function], ctypes.c_void_p).value or 0
