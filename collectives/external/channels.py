"""Each launcher's own way to bring one short message, the `ConnectInfo`, from one rank to all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Protocol

from dlaunch.collectives import slurm
from dlaunch.collectives.errors import CommunicationError, UsageError
from dlaunch.collectives.external.mpi_startup import start_launchers_mpi
from dlaunch.collectives.launcher_env import LauncherEnv
from dlaunch.store import Store, StoreError, StoreTimeout, StoreUnavailable, connect
from dlaunch.store.address import StoreAddress, join_host_port, split_host_port
from dlaunch.store.net import LOOPBACK
from dlaunch.store.retry import Deadline
from dlaunch.store.serve import serve
from dlaunch.store.tcp import search
from dlaunch.store.tcp.server import StoreServer

_KEY = "dlaunch/connect-info"
_MPI_MESSAGE_BYTES = 4096

_kept: list[object] = []  # until the process ends


class NotReady(Exception):
    """Why there is no message so far."""


class BootstrapChannel(Protocol):
    is_leader: bool  # true on the one rank that starts the store
    host: str  # a name for that rank's node, if the launcher gives one

    def publish(self, info: bytes) -> None: ...

    def fetch(self) -> bytes:
        """The latest message, which may be an earlier attempt's. Raises NotYet rather than wait."""

    def close(self) -> None:
        """All ranks have joined, or will not."""


def open_channel(env: LauncherEnv, timeout: float) -> BootstrapChannel:
    match env.launcher.channel:
        case "mpi":
            return _Broadcast(env, timeout)
        case "torch":
            return _TorchStore(env, timeout)
        case "paddle":
            return _paddle_port(env)
        case "slurm":
            return _slurm_channel(env, timeout)


class _Broadcast:
    host = ""

    def __init__(self, env: LauncherEnv, timeout: float) -> None:
        self.is_leader = env.rank == 0
        self._world = start_launchers_mpi(env, timeout).comm
        self._message = bytearray(_MPI_MESSAGE_BYTES)
        self._request = None if self.is_leader else self._world.Ibcast(self._message)
        self._timeout = timeout

    def publish(self, info: bytes) -> None:
        self._message[: len(info)] = info
        request, deadline = self._world.Ibcast(self._message), Deadline(self._timeout)
        while not request.Test() and deadline.left:  # joining then names the absent
            time.sleep(0.001)

    def fetch(self) -> bytes:
        if self._request is not None and not self._request.Test():
            raise NotReady("rank 0 has not called dlaunch.init()")
        return bytes(self._message).rstrip(b"\0")

    def close(self) -> None:
        _kept.append(self._message)  # after a timeout, MPI may still use it


class _TorchStore:
    """Opened as torch's env:// opens it, so that the script can call init_process_group before or after."""

    def __init__(self, env: LauncherEnv, timeout: float) -> None:
        self.is_leader = env.rank == 0
        self.host, port = env.variable("MASTER_ADDR"), env.number("MASTER_PORT")
        try:
            from torch.distributed import TCPStore
        except ImportError as error:
            raise UsageError(
                f"under {env.launcher.name}, the ranks meet through torch's store, and torch cannot be "
                f"imported ({error}). Install torch, or start the script with dlaunch"
            ) from None
        serves = self.is_leader and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            self._store = TCPStore(
                self.host, port, is_master=serves, timeout=timedelta(seconds=timeout), multi_tenant=True
            )
        except (RuntimeError, TypeError) as error:
            raise self._failure(
                f"MASTER_ADDR and MASTER_PORT, {join_host_port(self.host, port)}", error
            ) from None

    def publish(self, info: bytes) -> None:
        try:
            self._store.set(_KEY, info)
        except RuntimeError as error:
            raise self._failure(self.host, error) from None

    def fetch(self) -> bytes:
        try:
            if self._store.check([_KEY]) and (info := self._store.get(_KEY)):
                return bytes(info)
        except RuntimeError as error:
            raise self._failure(self.host, error) from None
        raise NotReady("rank 0 has not called dlaunch.init()")

    def close(self) -> None:
        if self.is_leader:
            _kept.append(self._store)  # if we serve it, a faster rank may be in init_process_group
            with contextlib.suppress(RuntimeError):
                self._store.set(_KEY, b"")  # anyone can read this store, and the message holds the token

    @staticmethod
    def _failure(where: str, error: Exception) -> CommunicationError:
        reason = str(error).partition("\n")[0]
        return CommunicationError(f"cannot use torch's store at {where}: {reason}")


class _BootstrapPort:
    """The first free one of some ports that all ranks know. One rank hands out the message there."""

    def __init__(self, env: LauncherEnv, host: str, ports: Sequence[int], is_leader: bool, job: str) -> None:
        self.is_leader, self.host = is_leader, LOOPBACK if env.on_one_node else host
        self._ports, self._job, self._search = ports, job, search.PortSearch(self.host, ports, job)
        # The job's name keeps out other jobs that chose the same port. Only the user's token is a secret.
        self._token = hashlib.sha256(os.fsencode(f"{job}/{os.environ.get('DLAUNCH_TOKEN', '')}")).hexdigest()
        self._server: StoreServer | None = None

    def publish(self, info: bytes) -> None:
        try:
            listener = search.listen_on_first_free(LOOPBACK if self.host == LOOPBACK else "", self._ports)
        except OSError as error:
            raise CommunicationError(
                f"cannot listen on port {' or '.join(map(str, self._ports))}, where the ranks meet: {error}. "
                "Start the job again, which chooses another"
            ) from None
        self._server = serve(self._token, listener, initial={_KEY: info}, mark=search.name_mark(self._job))

    def fetch(self) -> bytes:
        try:
            url = f"tcp://{join_host_port(self.host, self._search.find())}"
            with connect(url, token=self._token, timeout=0) as store:
                return store.get(_KEY, timeout=0)
        except StoreError as error:
            raise NotReady(str(error)) from None

    def close(self) -> None:
        if self._server:
            self._server.close()


class _RedisKey:
    """It needs no port that the ranks know, and only those with Redis's password can read the message."""

    def __init__(self, url: str, host: str, is_leader: bool, job: str, timeout: float) -> None:
        self.is_leader, self.host = is_leader, host
        self._url, self._key, self._timeout = url, f"{_KEY}/{job}", timeout
        self._store: Store | None = None

    def publish(self, info: bytes) -> None:
        try:
            self._store = connect(self._url, timeout=self._timeout)
            self._store.set(self._key, info)
        except StoreError as error:
            raise self._failure(error) from None

    def fetch(self) -> bytes:
        try:
            self._store = self._store or connect(self._url, timeout=0)
            return self._store.get(self._key, timeout=0)
        except StoreTimeout:
            raise NotReady(f"the first rank on {self.host} has not called dlaunch.init()") from None
        except StoreUnavailable as error:
            raise NotReady(str(error)) from None
        except StoreError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        if self._store:
            with self._store, contextlib.suppress(StoreError):
                if self.is_leader:
                    self._store.delete(self._key)

    @staticmethod
    def _failure(error: StoreError) -> CommunicationError:
        return CommunicationError(f"the ranks cannot meet through the Redis of DLAUNCH_STORE: {error}")


def _paddle_port(env: LauncherEnv) -> _BootstrapPort:
    listed = env.variable("PADDLE_TRAINER_ENDPOINTS")
    endpoints = listed.split(",")
    if len(endpoints) != env.size:
        raise UsageError(f"PADDLE_TRAINER_ENDPOINTS lists {len(endpoints)} ranks, not the job's {env.size}")
    # Rank 1's, because under --ips Paddle serves its own store at rank 0's.
    host, port = split_host_port(endpoints[1])
    return _BootstrapPort(env, host, [port], env.rank == 1, listed)


def _slurm_channel(env: LauncherEnv, timeout: float) -> BootstrapChannel:
    try:
        hosts = slurm.expand(env.variable("SLURM_STEP_NODELIST"))
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"cannot read SLURM_STEP_NODELIST: {error}") from None
    job, step = env.number("SLURM_JOB_ID"), env.number("SLURM_STEP_ID")
    requeues = env.number("SLURM_RESTART_COUNT") if "SLURM_RESTART_COUNT" in os.environ else 0
    name = f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{job}.{step}.{requeues}"
    node = slurm.position(hosts, env.number("SLURM_NODEID"))
    first = node == env.number("SLURM_LOCALID") == 0  # which need not be rank 0
    if url := _redis_url():
        return _RedisKey(url, hosts[0], first, name, timeout)
    return _BootstrapPort(env, hosts[0], slurm.store_ports(job, step, requeues), first, name)


def _redis_url() -> str:
    """A tcp:// store is one that dlaunch's own nodes would serve."""
    url = os.environ.get("DLAUNCH_STORE", "")
    try:
        return url if url and StoreAddress.parse(url).redis else ""
    except StoreError as error:
        raise UsageError(f"cannot read DLAUNCH_STORE: {error}") from None
