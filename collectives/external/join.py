"""Gives a rank of another launcher's job all that dlaunch's own launcher would have given it.

One rank starts the store daemon and sends its address through the launcher's channel. Each registers in that
store, and the leader then publishes who is where.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

from dlaunch.collectives import network
from dlaunch.collectives.bootstrap.unified import abridged
from dlaunch.collectives.device import selection
from dlaunch.collectives.environment import ENDPOINTS_KEY, PREFIX, JobEnvironment
from dlaunch.collectives.errors import BootstrapTimeout, UsageError
from dlaunch.collectives.external.channels import BootstrapChannel, NotReady, open_channel
from dlaunch.collectives.external.connect_info import ConnectInfo, start_store_daemon
from dlaunch.collectives.external.mpi_startup import ExternalMPI
from dlaunch.collectives.launcher_env import LauncherEnv
from dlaunch.collectives.ports import Ports
from dlaunch.collectives.topology import Topology
from dlaunch.store import Store, StoreError, StoreTimeout, connect
from dlaunch.store.address import join_host_port
from dlaunch.store.housekeeping import addresses
from dlaunch.store.net import LOOPBACK, is_loopback
from dlaunch.store.retry import Deadline, backoff

# "PID IDENTITY" of the process that has joined, by which its children know that they are not ranks.
_JOINED = PREFIX + "JOINED"
_KEYS = "job"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_NOTICE_AFTER = 60.0


class ExternalJob(NamedTuple):
    job: JobEnvironment
    topology: Topology
    mpi: ExternalMPI | None  # None under mpiexec, where joining has started MPI
    held: tuple[Store, Ports]  # the daemon lives for as long as a rank is connected


class _Registration(NamedTuple):
    machine: str
    address: str  # of this end of the connection to the daemon
    daemon_address: str
    port: int
    process: str  # random, so that two processes never give the same entry


class _Location(NamedTuple):
    node: int
    address: str


_joined: ExternalJob | None = None


def join(env: LauncherEnv, timeout: float) -> ExternalJob:
    """A process joins once, however many worlds it makes."""
    global _joined
    identity = str(env.launcher.identity(os.environ))
    pid, _, taken = os.environ.get(_JOINED, "").partition(" ")
    if taken == identity and pid != str(os.getpid()):
        raise UsageError(
            f"this process only inherited the variables of rank {env.rank}, which is process {pid}; "
            "a communicator works only in the rank's own process"
        )
    if _joined is None:
        _joined = _join(env, timeout)
        os.environ[_JOINED] = f"{os.getpid()} {identity}"
    return _joined


def _join(env: LauncherEnv, timeout: float) -> ExternalJob:
    deadline = Deadline(timeout)
    with contextlib.closing(open_channel(env, timeout)) as channel, contextlib.ExitStack() as undo:
        ports = Ports(1)
        undo.callback(ports.release)
        if channel.is_leader:
            info, host = start_store_daemon(env.size, LOOPBACK if env.on_one_node else ""), LOOPBACK
            store = undo.enter_context(_register(env, info, host, ports))
            channel.publish(info.encode())
            _publish_locations(store, env, deadline)
        else:
            info, host, store = _connect(channel, env, ports, timeout, deadline)
            undo.enter_context(store)
        locations = _read_locations(store, env, timeout, deadline)
        undo.pop_all()

    node, address = locations[env.rank]
    topology = Topology(tuple(location.node for location in locations))
    on_node = topology.ranks_on(node)
    on_machine = on_node.index(env.rank), len(on_node)
    local_rank, local_size = env.local or on_machine
    if env.local is None:
        os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_size))
    if not topology.on_one_node:
        os.environ.update(network.interface_variables(address, os.environ))
    job = JobEnvironment(
        env.rank,
        env.size,
        local_rank,
        local_size,
        endpoint=join_host_port(address, ports.numbers[0]),
        store_url=_url(info, host),
        token=info.token,
        key_prefix=_KEYS,
        shm_prefix=info.shm_prefix,
        device=selection.current().kind,
        layout=[],  # a node's ranks need not be consecutive here
    )
    mpi = None if env.launcher.channel == "mpi" else ExternalMPI(env, info, store, node, on_machine)
    return ExternalJob(job, topology, mpi, (store, ports))


def _connect(
    channel: BootstrapChannel, env: LauncherEnv, ports: Ports, timeout: float, deadline: Deadline
) -> tuple[ConnectInfo, str, Store]:
    """The message may be left from an earlier attempt or script, so a failure means: fetch it again."""
    pauses, notice = backoff(_FIRST_PAUSE, _LONGEST_PAUSE), Deadline(_NOTICE_AFTER)
    while True:
        try:
            info = ConnectInfo.decode(channel.fetch())
        except NotReady as not_ready:
            reasons = [str(not_ready)]
        else:
            reasons = []
            hints = [channel.host] if channel.host and not env.on_one_node else []
            for host in dict.fromkeys([*hints, *info.hosts]):
                try:
                    return info, host, _register(env, info, host, ports)
                except (StoreError, NotReady) as error:
                    reasons.append(str(error))
        who = f"rank {env.rank} of {env.size}, started by {env.launcher.name},"
        why = "; ".join(reasons[:3])
        if not deadline.left:
            raise BootstrapTimeout(
                f"{who} did not reach the others in {timeout:g} s: {why}. Every rank must call "
                "dlaunch.init(), and the nodes must reach one another by the names that the launcher gives"
            )
        if not notice.left:
            print(f"dlaunch: {who} is still looking for the others: {why}", file=sys.stderr)
            notice = deadline
        time.sleep(next(pauses))


def _register(env: LauncherEnv, info: ConnectInfo, host: str, ports: Ports) -> Store:
    with contextlib.ExitStack() as undo:
        store = undo.enter_context(connect(_url(info, host), token=info.token, timeout=0))
        entry = json.dumps(
            _Registration(_machine(), *addresses(store), ports.numbers[0], os.urandom(8).hex())
        )
        if store.compare_set(f"rank/{env.rank}", None, entry.encode()) != entry.encode():
            raise NotReady(f"another process has already joined as rank {env.rank}")
        undo.pop_all()
    return store


def _publish_locations(store: Store, env: LauncherEnv, deadline: Deadline) -> None:
    keys = [f"rank/{rank}" for rank in range(env.size)]
    try:
        entries = [_Registration(*json.loads(data)) for data in store.multi_get(keys, timeout=deadline.left)]
    except StoreTimeout as timeout:
        store.set("locations", json.dumps({"missing": _ranks(timeout)}).encode())
        return
    # A host's own name may resolve to loopback, so the daemon's node goes by what the others reached.
    home = entries[env.rank].machine
    outside = [entry.daemon_address for entry in entries if entry.machine != home]
    home_address = next((found for found in outside if not is_loopback(found)), LOOPBACK)
    nodes: dict[str, int] = {}
    locations = [
        _Location(
            nodes.setdefault(entry.machine, len(nodes)),
            home_address if entry.machine == home else entry.address,
        )
        for entry in entries
    ]
    endpoints = (
        join_host_port(location.address, entry.port)
        for location, entry in zip(locations, entries, strict=True)
    )
    store.prefixed(_KEYS).set(ENDPOINTS_KEY, ",".join(endpoints).encode())
    store.set("locations", json.dumps({"found": locations}).encode())


def _read_locations(store: Store, env: LauncherEnv, timeout: float, deadline: Deadline) -> list[_Location]:
    try:
        try:
            table = json.loads(store.get("locations", timeout=deadline.left))
        except StoreTimeout:
            store.wait([f"rank/{rank}" for rank in range(env.size)], timeout=0)
            table = json.loads(store.get("locations", timeout=timeout))  # all are here, so it is on its way
    except StoreTimeout as absent:
        if absent.missing == ["locations"]:
            raise
        table = {"missing": _ranks(absent)}
    if missing := table.get("missing"):
        raise BootstrapTimeout(
            f"the {env.size} ranks started by {env.launcher.name} did not meet in {timeout:g} s: still "
            f"waiting for rank{'s' * (len(missing) > 1)} {abridged(missing)}. "
            "Every rank must call dlaunch.init()",
            missing,
        )
    return [_Location(*location) for location in table["found"]]


def _machine() -> str:
    """The same for processes that can share memory. Containers may have one name and not one /dev/shm."""
    try:
        boot, memory = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.stat("/dev/shm").st_dev
    except OSError:
        return socket.gethostname()
    return f"{socket.gethostname()} {boot} {memory}"


def _url(info: ConnectInfo, host: str) -> str:
    return f"tcp://{join_host_port(host, info.store_port)}"


def _ranks(timeout: StoreTimeout) -> list[int]:
    return [int(key.removeprefix("rank/")) for key in timeout.missing]
