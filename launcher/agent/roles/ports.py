"""`wait_for_port`: sees this node's ranks begin to listen. Linux tells that without a connection to them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import socket
from collections.abc import Collection

from dlaunch.launcher import formatting
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.ranks.rank import Rank
from dlaunch.launcher.agent.status import connections, rank_status
from dlaunch.launcher.agent.supervision.supervisor_messages import RankListening
from dlaunch.launcher.child import system
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure import stalls
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import net

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.02, 0.5
_WORTH_A_WORD = 10.0
_FRAMES_SHOWN = 4


async def watch_ports(services: AgentServices, attempt: Attempt) -> None:
    """Until no rank here is left to start, and none to listen."""
    loop, limit = asyncio.get_running_loop(), services.config.rendezvous.join_timeout
    groups = {world: world.group() for world in attempt.worlds}
    ports = {n: world.port(n) for world, group in groups.items() if group.is_awaited for n in world.numbers}
    held = [world for world, group in groups.items() if group.waits_for_ports]
    listening: set[int] = set()
    began, has_spoken = loop.time(), False
    while True:
        late = [number for number in ports if number not in listening]
        if not late and all(world.numbers[0] in attempt.ranks for world in held):
            return
        waited = loop.time() - began
        if waited >= _WORTH_A_WORD and not has_spoken:
            has_spoken = True
            services.publish(Notice(_describe_wait(services, attempt, late)))
        if late and waited >= limit and (failure := await _timeout(attempt, late, ports[late[0]], limit)):
            services.post(AttemptFault(failure))
            return
        await asyncio.sleep(min(max(waited / 20, _SHORTEST_PERIOD), _LONGEST_PERIOD))
        running = {ports[n]: rank for n in late if (rank := attempt.ranks.get(n)) and rank.is_running}
        for port, addresses in (await _listeners(running, attempt.assignment.address)).items():
            listening.add((rank := running[port]).number)
            services.post(RankListening(rank.number))
            if all(map(net.is_loopback, addresses)) and not net.is_loopback(attempt.assignment.address):
                services.publish(Notice(_describe_loopback(attempt, rank)))


async def _listeners(ports: Collection[int], address: str) -> dict[int, list[str]]:
    """Those of `ports` that are listened on, each with the addresses."""

    def look() -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for each in connections.table() if system.IS_LINUX else ():
            if each.state == connections.LISTEN and each.port in ports:
                found.setdefault(each.port, []).append(each.address)
        for port in () if system.IS_LINUX else ports:
            with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=1):
                found[port] = [address]
        return found

    return await in_thread(look) if ports else {}


def _describe_wait(services: AgentServices, attempt: Attempt, late: list[int]) -> str:
    awaited = [role.role for role in services.config.roles if role.spec and role.spec.wait_for_port]
    who = f"{attempt.names.describe(*late)} on {attempt.host}"
    who = who if late else f"the ranks of {formatting.some(awaited)} on other nodes"
    limit = formatting.duration(services.config.rendezvous.join_timeout)
    return f"waiting up to --join-timeout {limit} for {who} to listen on ROLE_PORT"


def _describe_loopback(attempt: Attempt, rank: Rank) -> str:
    return (
        f"warning: {rank.world.role} listens only on loopback, but the other roles are told this node's "
        f'address, {attempt.assignment.address}; bind ROLE_PORT on "", which is all addresses'
    )


async def _timeout(attempt: Attempt, late: list[int], port: int, limit: float) -> Failure | None:
    """None while somebody is debugging one of them."""
    views = [view for view in await rank_status.fresh_views(attempt, stacks=True) if view.rank in late]
    if not views or any(view.state == "debugger" for view in views):
        return None
    message = f"did not listen on its ROLE_PORT, {port}, within --join-timeout {formatting.duration(limit)}"
    if late[1:]:
        message += f"; nor did {attempt.names.describe(*late[1:])}"
    detail = "\n".join(stalls.grouped_stacks(views, _FRAMES_SHOWN))
    hint = "Have it listen on the TCP port in that variable, or leave wait_for_port out of its role."
    failure = Failure("startup", message, EXIT_TIMEOUT, detail=detail, hint=hint).of_rank(views[0])
    return dataclasses.replace(failure, log=attempt.ranks[views[0].rank].log)
