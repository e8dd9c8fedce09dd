"""Divides this host's accelerators among the roles.

A fork server needs its role's mask before the node knows its rank. So a role has the same devices on all its
nodes, and none that belongs to a role with which it may share one.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import field

from dlaunch.collectives.device.inventory import cpu_is_forced, take_inventory
from dlaunch.launcher import formatting
from dlaunch.launcher.config.devices import visible_entries
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import RoleSpec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.roles import place


@dataclass(frozen=True)
class Share:
    mask: dict[str, str] = field(default_factory=dict)
    shortage: str = ""  # why the role gets none


def divide(roles: Sequence[RoleSpec], request: LaunchRequest, env: Mapping[str, str]) -> dict[str, Share]:
    """By role. First come those with a mask of their own, then those that name a kind, then the others."""
    wishes = {role.name: role.device or request.device for role in roles}
    kinds = {wish: None if wish == "auto" else wish for wish in wishes.values() if wish != "cpu"}
    found = {wish: take_inventory(env, kind) for wish, kind in kinds.items() if not cpu_is_forced(env)}
    pools = {wish: visible_entries(each, env) for wish, each in found.items() if each.vendor}
    if not pools:
        return {role.name: Share() for role in roles}
    own = {role.name: dict(pair.split("=", 1) for pair in role.env) for role in roles}
    masks = {
        role: {name: variables[name] for name, _ in pools.values() if name in variables}
        for role, variables in own.items()
    }
    neighbours, shortages = _neighbours(roles, *(request.nnodes or (1, 1))), {}
    for role in sorted(roles, key=lambda role: wishes[role.name] == "auto"):
        wish = wishes[role.name]
        if wish not in pools or masks[role.name] or cpu_is_forced(own[role.name]):
            continue
        name, entries = pools[wish]
        takers = [other for other in masks if other in neighbours[role.name] and masks[other].get(name)]
        taken = {entry.strip() for other in takers for entry in masks[other][name].split(",")}
        free = [entry for entry in entries if entry not in taken]
        if len(free) >= role.nproc:
            masks[role.name] = {name: ",".join(free[: role.nproc])}
            continue
        others = f", of which {len(entries) - len(free)} went to {formatting.some(takers)}" if takers else ""
        ranks = formatting.count(role.nproc, "rank")
        shortages[role.name] = (
            f"it has {ranks} on {os.uname().nodename}, where {found[wish].summary()}{others}"
        )
    for name, mask in masks.items():  # a role on the CPU must not use another's by default
        hidden = {variable: "" for other in neighbours[name] for variable in masks[other]}
        masks[name] = hidden | mask
    return {name: Share(mask, shortages.get(name, "")) for name, mask in masks.items()}


def _neighbours(roles: Sequence[RoleSpec], fewest: int, most: int) -> dict[str, set[str]]:
    """The roles with which each shares a node, at any size of the job. Beyond a point, size adds none."""
    shapes, found = [role.shape for role in roles], {role.name: set[str]() for role in roles}
    for nnodes in range(fewest, max(fewest, min(most, sum(role.nodes for role in roles))) + 1):
        for sizes in set(zip(*place(shapes, nnodes), strict=True)):
            here = {role.name for role, size in zip(roles, sizes, strict=True) if size}
            for name in here:
                found[name] |= here - {name}
    return found
