"""From a seat in another launcher's job to all that dlaunch's own launcher would have given the rank.

One rank starts the keeper and invites the others through the launcher's channel. Each answers the roll call
in the keeper's store, and the inviting rank then publishes who is where.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

from dlaunch.collectives import network
from dlaunch.collectives.bootstrap.interface import abridged
from dlaunch.collectives.device import selection
from dlaunch.collectives.environment import ENDPOINTS_KEY, PREFIX, JobEnvironment
from dlaunch.collectives.errors import BootstrapTimeout, UsageError
from dlaunch.collectives.external import startup
from dlaunch.collectives.external.channels import LOOPBACK, Channel, NotYet, open_channel
from dlaunch.collectives.external.invitation import Invitation, start_keeper
from dlaunch.collectives.external.seat import Seat
from dlaunch.collectives.ports import Ports
from dlaunch.store import Store, StoreError, StoreTimeout, connect
from dlaunch.store.address import join_host_port
from dlaunch.store.housekeeping import addresses

# "PID SEAT" of the process that has joined, by which its children know that they are not ranks.
_JOINED = PREFIX + "JOINED"
_KEYS = "job"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.25
_NOTICE_AFTER = 60.0


class Joined(NamedTuple):
    job: JobEnvironment
    mpi: startup.GuestMPI | None  # None under mpiexec, where joining has started MPI
    held: tuple[Store, Ports]  # the keeper lives for as long as a rank is connected


class _Answer(NamedTuple):
    machine: str
    address: str  # of this end of the connection to the keeper
    keepers_address: str
    port: int
    process: str  # random, so that two processes never give the same answer


class _Place(NamedTuple):
    node: int
    address: str


_joined: Joined | None = None


def join(seat: Seat, timeout: float) -> Joined:
    """A process joins once, however many worlds it makes."""
    global _joined
    identity = str(seat.launcher.identity(os.environ))
    pid, _, taken = os.environ.get(_JOINED, "").partition(" ")
    if taken == identity and pid != str(os.getpid()):
        raise UsageError(
            f"this process only inherited the variables of rank {seat.rank}, which is process {pid}; "
            "a communicator works only in the rank's own process"
        )
    if _joined is None:
        _joined = _join(seat, timeout)
        os.environ[_JOINED] = f"{os.getpid()} {identity}"
    return _joined


def _join(seat: Seat, timeout: float) -> Joined:
    deadline = time.monotonic() + timeout
    with contextlib.closing(open_channel(seat, timeout)) as channel, contextlib.ExitStack() as undo:
        ports = Ports(1)
        undo.callback(ports.release)
        if channel.invites:
            invitation, host = start_keeper(seat.size, LOOPBACK if seat.on_one_node else ""), LOOPBACK
            store = undo.enter_context(_enter(seat, invitation, host, ports))
            channel.publish(invitation.encode())
            _call_roll(store, seat, deadline)
        else:
            invitation, host, store = _accept(channel, seat, ports, timeout, deadline)
            undo.enter_context(store)
        places = _read_roll(store, seat, timeout, deadline)
        undo.pop_all()

    node, address = places[seat.rank]
    neighbours = [rank for rank, place in enumerate(places) if place.node == node]
    on_machine = neighbours.index(seat.rank), len(neighbours)
    local_rank, local_size = seat.local or on_machine
    if seat.local is None:
        os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_size))
    if len(neighbours) < seat.size:
        os.environ.update(network.interface_variables(address, os.environ))
    job = JobEnvironment(
        seat.rank,
        seat.size,
        local_rank,
        local_size,
        endpoint=join_host_port(address, ports.numbers[0]),
        store_url=_url(invitation, host),
        token=invitation.token,
        key_prefix=_KEYS,
        shm_prefix=invitation.shm_prefix,
        device=selection.current().kind,
    )
    mpi = (
        None
        if seat.launcher.channel == "mpi"
        else startup.GuestMPI(seat, invitation, store, node, on_machine)
    )
    return Joined(job, mpi, (store, ports))


def _accept(
    channel: Channel, seat: Seat, ports: Ports, timeout: float, deadline: float
) -> tuple[Invitation, str, Store]:
    """An invitation may be left from an earlier attempt or script, so a failure means: fetch it again."""
    pause, notice_at = _FIRST_PAUSE, time.monotonic() + _NOTICE_AFTER
    while True:
        try:
            invitation = Invitation.decode(channel.fetch())
        except NotYet as not_yet:
            reasons = [str(not_yet)]
        else:
            reasons = []
            hints = [channel.host] if channel.host and not seat.on_one_node else []
            for host in dict.fromkeys([*hints, *invitation.hosts]):
                try:
                    return invitation, host, _enter(seat, invitation, host, ports)
                except (StoreError, NotYet) as error:
                    reasons.append(str(error))
        who, why = (
            f"rank {seat.rank} of {seat.size}, started by {seat.launcher.name},",
            "; ".join(reasons[:3]),
        )
        if time.monotonic() >= deadline:
            raise BootstrapTimeout(
                f"{who} did not reach the others in {timeout:g} s: {why}. Every rank must call "
                "dlaunch.init(), and the nodes must reach one another by the names that the launcher gives"
            )
        if time.monotonic() >= notice_at:
            print(f"dlaunch: {who} is still looking for the others: {why}", file=sys.stderr)
            notice_at = deadline
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _enter(seat: Seat, invitation: Invitation, host: str, ports: Ports) -> Store:
    with contextlib.ExitStack() as undo:
        store = undo.enter_context(connect(_url(invitation, host), token=invitation.token, timeout=0))
        answer = json.dumps(_Answer(_machine(), *addresses(store), ports.numbers[0], os.urandom(8).hex()))
        if store.compare_set(f"answer/{seat.rank}", None, answer.encode()) != answer.encode():
            raise NotYet(f"another process has already joined as rank {seat.rank}")
        undo.pop_all()
    return store


def _call_roll(store: Store, seat: Seat, deadline: float) -> None:
    keys = [f"answer/{rank}" for rank in range(seat.size)]
    try:
        answers = [_Answer(*json.loads(data)) for data in store.multi_get(keys, timeout=_left(deadline))]
    except StoreTimeout as timeout:
        store.set("roll", json.dumps({"missing": _ranks(timeout)}).encode())
        return
    # A host's own name may resolve to loopback, so the keeper's node goes by what the others reached.
    home = answers[seat.rank].machine
    outside = [answer.keepers_address for answer in answers if answer.machine != home]
    home_address = next((found for found in outside if not ipaddress.ip_address(found).is_loopback), LOOPBACK)
    nodes: dict[str, int] = {}
    places = [
        _Place(
            nodes.setdefault(answer.machine, len(nodes)),
            home_address if answer.machine == home else answer.address,
        )
        for answer in answers
    ]
    endpoints = (
        join_host_port(place.address, answer.port) for place, answer in zip(places, answers, strict=True)
    )
    store.prefixed(_KEYS).set(ENDPOINTS_KEY, ",".join(endpoints).encode())
    store.set("roll", json.dumps({"places": places}).encode())


def _read_roll(store: Store, seat: Seat, timeout: float, deadline: float) -> list[_Place]:
    try:
        try:
            roll = json.loads(store.get("roll", timeout=_left(deadline)))
        except StoreTimeout:
            store.wait([f"answer/{rank}" for rank in range(seat.size)], timeout=0)
            roll = json.loads(store.get("roll", timeout=timeout))  # all are here, so it is on its way
    except StoreTimeout as absent:
        if absent.missing == ["roll"]:
            raise
        roll = {"missing": _ranks(absent)}
    if missing := roll.get("missing"):
        raise BootstrapTimeout(
            f"the {seat.size} ranks started by {seat.launcher.name} did not meet in {timeout:g} s: still "
            f"waiting for rank{'s' * (len(missing) > 1)} {abridged(missing)}. "
            "Every rank must call dlaunch.init()",
            missing,
        )
    return [_Place(*place) for place in roll["places"]]


def _machine() -> str:
    """The same for processes that can share memory. Containers may have one name and not one /dev/shm."""
    try:
        boot, memory = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.stat("/dev/shm").st_dev
    except OSError:
        return socket.gethostname()
    return f"{socket.gethostname()} {boot} {memory}"


def _url(invitation: Invitation, host: str) -> str:
    return f"tcp://{join_host_port(host, invitation.store_port)}"


def _ranks(timeout: StoreTimeout) -> list[int]:
    return [int(key.removeprefix("answer/")) for key in timeout.missing]


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
