"""Which of the job's nodes run a spawned world's processes. No I/O but for a hostfile."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence

from dlaunch.collectives.pmi.dynamic import SpawnCommand
from dlaunch.launcher import formatting
from dlaunch.launcher.config.hostfile import LOCALHOST, Host, parse_hosts, read_hostfile
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.rendezvous.state import NodeSlot

Shares = list[tuple[int, int]]  # a node's rank and its number of processes, in the order of their ranks


def names_hosts(command: SpawnCommand) -> bool:
    return bool(command.info.keys() & {"host", "hosts", "hostfile"})


def spread(count: int, nodes: Sequence[NodeSlot], own: int) -> Shares:
    """From the caller's node on, each takes as many as it has ranks, round after round."""
    order = [*range(own, len(nodes)), *range(own)]
    return _deal(count, [(index, nodes[index].nproc) for index in order])


def on_named_hosts(
    commands: Sequence[SpawnCommand], nodes: Sequence[NodeSlot], listed: Sequence[str], own: int, folder: str
) -> Shares:
    """`listed` has the names that the user gave the nodes, if known. `folder` is the caller's."""
    shares: Shares = []
    for command in commands:
        slots = [(_find(host.name, nodes, listed, own), host.slots or 1) for host in _hosts(command, folder)]
        shares += _deal(command.count, slots)
    runs = itertools.groupby(shares, key=lambda share: share[0])
    shares = [(index, sum(count for _, count in run)) for index, run in runs]
    if len(dict(shares)) < len(shares):
        raise RequestError("a host's processes must have consecutive ranks; put its commands side by side")
    return shares


def _hosts(command: SpawnCommand, folder: str) -> list[Host]:
    if path := command.info.get("hostfile"):
        return read_hostfile(os.path.join(folder, path))
    return parse_hosts(
        command.info.get("host") or command.info.get("hosts") or LOCALHOST, "the info key host"
    )


def _find(name: str, nodes: Sequence[NodeSlot], listed: Sequence[str], own: int) -> int:
    if name.lower() in (LOCALHOST, "127.0.0.1", "::1"):
        return own
    for index in (own, *(index for index, node in enumerate(nodes) if node.nproc)):
        known = [each.lower() for each in (nodes[index].host, *listed[index : index + 1])]
        short = [each.partition(".")[0] for each in known]
        if name.lower() in (*known, *short, nodes[index].address) or name.lower().partition(".")[0] in known:
            return index
    hosts = formatting.some(list(dict.fromkeys(node.host for node in nodes if node.nproc)))
    raise RequestError(f"the host {name} runs none of its parents' ranks; name one that does: {hosts}")


def _deal(count: int, slots: Shares) -> Shares:
    rounds, rest = divmod(count, sum(room for _, room in slots))
    shares = []
    for index, room in slots:
        shares.append((index, rounds * room + min(room, rest)))
        rest -= min(room, rest)
    return [share for share in shares if share[1]]
