"""What differs between the nodes of a launch: their requests, variables and ways to the store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.launcher import cgroups
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.protocol import StoreRoute
from dlaunch.store import net


def request(shared: LaunchRequest, node: RemoteNode, nodes: Sequence[RemoteNode]) -> LaunchRequest:
    env = (*shared.env_by_host.get(node.host.name, ()), *shared.env)
    own = replace(shared, nproc=node.host.slots or shared.nproc, env=env, env_by_host={})
    here = [each for each in nodes if (each.is_local if node.is_local else each.host.name == node.host.name)]
    slots, place = tuple(each.host.slots or shared.nproc or 0 for each in here), here.index(node)
    own = replace(own, neighbours=(slots[:place], slots[place + 1 :]))
    if not (own.metrics and own.metrics[1]):
        return own
    return replace(own, metrics=(own.metrics[0], own.metrics[1] + place))


def variables(shared: LaunchRequest, node: RemoteNode, nodes: Sequence[RemoteNode]) -> dict[str, str]:
    if not node.is_local:
        return login.travelling(os.environ)
    # Each of several nodes on this machine would take the whole of it for its own.
    in_roles = sum(role.nproc for role in shared.roles)
    here = [in_roles or other.host.slots or shared.nproc or 1 for other in nodes if other.is_local]
    if len(here) == 1 or os.environ.get("OMP_NUM_THREADS") or shared.bind != "none":
        return {}
    return {"OMP_NUM_THREADS": str(max(1, cgroups.usable_cpus() // sum(here)))}


def store_route(first: RemoteNode, node: RemoteNode | None) -> StoreRoute:
    """To the store, for a node or for the launcher. An end of an ssh connection is known to work."""
    assert first.ready
    if first.is_local and (node is None or node.is_local):
        return StoreRoute("", net.LOOPBACK, first.ready.port)
    if first.is_local and node and node.ready:
        return StoreRoute(
            first.host.name, [*node.ready.ssh_addresses, os.uname().nodename][0], first.ready.port
        )
    return StoreRoute(first.host.name, [*first.ready.ssh_addresses[1:], first.host.name][0], first.ready.port)
