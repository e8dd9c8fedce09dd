"""Divides this host's accelerators among the roles.

A fork server needs its role's mask before the node knows its rank. So a role has the same devices on all its
nodes, and none that belongs to a role with which it may share one.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import field

from dlaunch.collectives.device.inventory import cpu_is_forced, take_inventory
from dlaunch.collectives.device.vendor import Accelerator, Vendor
from dlaunch.launcher import formatting
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.role import RoleSpec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.roles import RoleShape, place


@dataclass(frozen=True)
class Share:
    mask: dict[str, str] = field(default_factory=dict)
    shortage: str = ""  # why the role gets none


def divide(roles: Sequence[RoleSpec], request: LaunchRequest, env: Mapping[str, str]) -> dict[str, Share]:
    """By role. First come those with a mask of their own, then those that name a kind, then the others."""
    wishes = {role.name: role.device or request.device for role in roles}
    kinds = {wish: None if wish == "auto" else wish for wish in wishes.values() if wish != "cpu"}
    found = {wish: take_inventory(env, kind) for wish, kind in kinds.items() if not cpu_is_forced(env)}
    vendors = [each.vendor for each in found.values() if each.vendor]
    if not vendors:
        return {role.name: Share() for role in roles}
    own = {role.name: dict(pair.split("=", 1) for pair in role.env) for role in roles}
    held = {name: _held_by_own_masks(vendors, variables, env) for name, variables in own.items()}
    masks = {role.name: dict[str, str]() for role in roles}
    neighbours, shortages = _neighbours(roles, *(request.nnodes or (1, 1))), {}
    for role in sorted(roles, key=lambda role: wishes[role.name] == "auto"):
        pool = found.get(wishes[role.name])
        if not (pool and pool.vendor) or held[role.name] or cpu_is_forced(own[role.name]):
            continue
        takers = [name for name in held if name in neighbours[role.name] and held[name].get(pool.vendor)]
        free = [one for one in pool.devices if not any(one in held[name][pool.vendor] for name in takers)]
        if len(free) >= role.nproc:
            held[role.name] = {pool.vendor: free[: role.nproc]}
            masks[role.name] = pool.vendor.showing(free[: role.nproc], env)
            continue
        gone = len(pool.devices) - len(free)
        others = f", of which {gone} went to {formatting.some(takers)}" if takers else ""
        ranks = formatting.count(role.nproc, "rank")
        shortages[role.name] = f"it has {ranks} on {os.uname().nodename}, where {pool.summary()}{others}"
    for name in masks:  # a role on the CPU must not use another's by default
        for vendor in vendors:
            if vendor not in held[name] and any(vendor in held[other] for other in neighbours[name]):
                masks[name] = vendor.showing([], env) | masks[name]
    return {name: Share(mask, shortages.get(name, "")) for name, mask in masks.items()}


def _held_by_own_masks(
    vendors: Sequence[Vendor], own: Mapping[str, str], env: Mapping[str, str]
) -> dict[Vendor, Sequence[Accelerator]]:
    """The devices themselves, since masks may name one device in different ways."""
    held, env = dict[Vendor, Sequence[Accelerator]](), {**env, **own}
    for vendor in dict.fromkeys(vendors):
        if own.keys() & vendor.masks_in_force(env):
            found = take_inventory(env, vendor.kind)
            held[vendor] = found.devices if found.vendor is vendor else ()
    return held


def _neighbours(roles: Sequence[RoleSpec], fewest: int, most: int) -> dict[str, set[str]]:
    """The roles with which each shares a node, at any size of the job."""
    found = {role.name: set[str]() for role in roles}
    for sizes in placements([role.shape for role in roles], fewest, most):
        here = {role.name for role, size in zip(roles, sizes, strict=True) if size}
        for name in here:
            found[name] |= here - {name}
    return found


def placements(roles: Sequence[RoleShape], fewest: int, most: int) -> set[tuple[int, ...]]:
    """What a node may be given, as ranks by role. Beyond a point, more nodes add no fuller one."""
    counts = range(fewest, max(fewest, min(most, sum(role.nodes for role in roles))) + 1)
    return {sizes for nnodes in counts for sizes in zip(*place(roles, nnodes), strict=True)}
