"""Each launcher's own way to bring one short message, the invitation, from one rank to all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from datetime import timedelta
from typing import Protocol

from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.external.seat import Seat
from dlaunch.collectives.external.slurm_hostlist import expand
from dlaunch.collectives.external.slurm_port import store_port
from dlaunch.collectives.external.startup import start_launchers_mpi
from dlaunch.store import StoreError, connect, net
from dlaunch.store.address import join_host_port, split_host_port
from dlaunch.store.serve import serve
from dlaunch.store.tcp.server import StoreServer

LOOPBACK = "127.0.0.1"
_KEY = "dlaunch/invitation"
_MPI_MESSAGE_BYTES = 4096

_kept: list[object] = []  # until the process ends


class NotYet(Exception):
    """Why there is no invitation so far."""


class Channel(Protocol):
    invites: bool  # true on the one rank that starts the store
    host: str  # a name for that rank's node, if the launcher gives one

    def publish(self, invitation: bytes) -> None: ...

    def fetch(self) -> bytes:
        """The latest invitation, which may be an earlier attempt's. Raises NotYet rather than wait."""

    def close(self) -> None:
        """All ranks have joined, or will not."""


def open_channel(seat: Seat, timeout: float) -> Channel:
    match seat.launcher.channel:
        case "mpi":
            return _Broadcast(seat, timeout)
        case "torch":
            return _TorchStore(seat, timeout)
        case "paddle":
            return _paddle_door(seat)
        case "slurm":
            return _slurm_door(seat)


class _Broadcast:
    host = ""

    def __init__(self, seat: Seat, timeout: float) -> None:
        self.invites = seat.rank == 0
        self._world = start_launchers_mpi(seat, timeout).comm
        self._message = bytearray(_MPI_MESSAGE_BYTES)
        self._request = None if self.invites else self._world.Ibcast(self._message)
        self._timeout = timeout

    def publish(self, invitation: bytes) -> None:
        self._message[: len(invitation)] = invitation
        request, deadline = self._world.Ibcast(self._message), time.monotonic() + self._timeout
        while not request.Test() and time.monotonic() < deadline:  # the roll call names the absent
            time.sleep(0.001)

    def fetch(self) -> bytes:
        if self._request is not None and not self._request.Test():
            raise NotYet("rank 0 has not called dlaunch.init()")
        return bytes(self._message).rstrip(b"\0")

    def close(self) -> None:
        _kept.append(self._message)  # after a timeout, MPI may still use it


class _TorchStore:
    """Opened as torch's env:// opens it, so that the script can call init_process_group before or after."""

    def __init__(self, seat: Seat, timeout: float) -> None:
        self.invites = seat.rank == 0
        self.host, port = seat.variable("MASTER_ADDR"), seat.number("MASTER_PORT")
        try:
            from torch.distributed import TCPStore
        except ImportError as error:
            raise UsageError(
                f"under {seat.launcher.name}, the ranks meet through torch's store, and torch cannot be "
                f"imported ({error}). Install torch, or start the script with dlaunch"
            ) from None
        serves = self.invites and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            self._store = TCPStore(
                self.host, port, is_master=serves, timeout=timedelta(seconds=timeout), multi_tenant=True
            )
        except (RuntimeError, TypeError) as error:
            raise self._failure(
                f"MASTER_ADDR and MASTER_PORT, {join_host_port(self.host, port)}", error
            ) from None

    def publish(self, invitation: bytes) -> None:
        try:
            self._store.set(_KEY, invitation)
        except RuntimeError as error:
            raise self._failure(self.host, error) from None

    def fetch(self) -> bytes:
        try:
            if self._store.check([_KEY]) and (invitation := self._store.get(_KEY)):
                return bytes(invitation)
        except RuntimeError as error:
            raise self._failure(self.host, error) from None
        raise NotYet("rank 0 has not called dlaunch.init()")

    def close(self) -> None:
        if self.invites:
            _kept.append(self._store)  # if we serve it, a faster rank may be in init_process_group
            with contextlib.suppress(RuntimeError):
                self._store.set(_KEY, b"")  # anyone can read this store, and the invitation holds the token

    @staticmethod
    def _failure(where: str, error: Exception) -> CommunicationError:
        reason = str(error).partition("\n")[0]
        return CommunicationError(f"cannot use torch's store at {where}: {reason}")


class _Door:
    """A port that all ranks know, at which one hands out the invitation until all have come."""

    def __init__(self, seat: Seat, host: str, port: int, invites: bool, job: str) -> None:
        self.invites, self.host, self._port = invites, LOOPBACK if seat.on_one_node else host, port
        # The job's name keeps out other jobs that chose the same port. Only the user's token is a secret.
        self._token = hashlib.sha256(os.fsencode(f"{job}/{os.environ.get('DLAUNCH_TOKEN', '')}")).hexdigest()
        self._server: StoreServer | None = None

    def publish(self, invitation: bytes) -> None:
        try:
            listener = net.listen(LOOPBACK if self.host == LOOPBACK else "", self._port)
        except OSError as error:
            raise CommunicationError(
                f"cannot listen on port {self._port}, where the ranks meet: {error}. "
                "Start the job again, which chooses another"
            ) from None
        self._server = serve(self._token, listener, initial={_KEY: invitation})

    def fetch(self) -> bytes:
        try:
            with connect(
                f"tcp://{join_host_port(self.host, self._port)}", token=self._token, timeout=0
            ) as door:
                return door.get(_KEY, timeout=0)
        except StoreError as error:
            raise NotYet(str(error)) from None

    def close(self) -> None:
        if self._server:
            self._server.close()


def _paddle_door(seat: Seat) -> _Door:
    listed = seat.variable("PADDLE_TRAINER_ENDPOINTS")
    endpoints = listed.split(",")
    if len(endpoints) != seat.size:
        raise UsageError(f"PADDLE_TRAINER_ENDPOINTS lists {len(endpoints)} ranks, not the job's {seat.size}")
    # Rank 1's, because under --ips Paddle serves its own store at rank 0's.
    return _Door(seat, *split_host_port(endpoints[1]), seat.rank == 1, listed)


def _slurm_door(seat: Seat) -> _Door:
    try:
        host = expand(seat.variable("SLURM_STEP_NODELIST"))[0]
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"cannot read SLURM_STEP_NODELIST: {error}") from None
    job, step = seat.number("SLURM_JOB_ID"), seat.number("SLURM_STEP_ID")
    requeues = seat.number("SLURM_RESTART_COUNT") if "SLURM_RESTART_COUNT" in os.environ else 0
    first = seat.number("SLURM_NODEID") == seat.number("SLURM_LOCALID") == 0  # which need not be rank 0
    return _Door(seat, host, store_port(job, step, requeues), first, f"{job}.{step}.{requeues}")
