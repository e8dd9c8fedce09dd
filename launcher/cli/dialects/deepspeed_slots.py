"""Which hosts a `deepspeed` line runs on, and on which of their slots. A slot is a device's number."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli.dialects.translation import ForeignArg, ForeignArgs
from dlaunch.launcher.config.hostfile import LOCALHOST, Host, format_hosts
from dlaunch.launcher.config.job import MAX_RANKS_PER_NODE
from dlaunch.launcher.config.request import LaunchRequest

MASK, _HIP_MASK = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"

Chosen = list[tuple[Host, Sequence[int]]]  # no slots: as many as the host has devices


def this_host() -> Host:
    """The numbers in a filter are the host's, whatever the mask."""
    from dlaunch.collectives.device.inventory import take_inventory

    unmasked = {name: value for name, value in os.environ.items() if name not in (MASK, _HIP_MASK)}
    return Host(LOCALHOST, len(take_inventory(unmasked).devices) or None)


def choose(hosts: list[Host], flags: ForeignArgs) -> Chosen:
    """By a filter, or by `num_nodes` and `num_gpus`. The hosts keep their order."""
    if given := flags.get("include") or flags.get("exclude"):
        return _filter(hosts, given, keeps="include" in flags)
    if nodes := flags.get("num_nodes"):
        if nodes.number(1) > len(hosts):
            listed = formatting.count(len(hosts), "host")
            raise click.UsageError(f"{nodes} is more than the {listed} listed; add hosts, or lower it")
        hosts = hosts[: nodes.number(1)]
    count = flags["num_gpus"].number(1, MAX_RANKS_PER_NODE) if "num_gpus" in flags else 0
    return [(host, range(count or host.slots or 0)) for host in hosts]


def run_on(request: LaunchRequest, chosen: Chosen) -> LaunchRequest:
    hosts = [replace(host, slots=len(slots) or None) for host, slots in chosen]
    return replace(request, hosts=format_hosts(hosts), hostfile=None)


def masks(slots: Sequence[int], within: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """As NAME=VALUE. `within` has this host's masks; the first devices of each stand for the slots."""
    if not slots:
        return ()

    def numbers(name: str) -> str:
        mask = (within or {}).get(name)
        return ",".join(mask.split(",")[: len(slots)] if mask else map(str, slots))

    found = {MASK: numbers(MASK)}
    if within and _HIP_MASK in within:  # beside it, ROCm pays no heed to CUDA's
        found[_HIP_MASK] = numbers(_HIP_MASK)
    if slots[-1] != len(slots) - 1:
        found["ZE_AFFINITY_MASK"] = found[MASK]
    return tuple(map("=".join, found.items()))


def _filter(hosts: list[Host], given: ForeignArg, *, keeps: bool) -> Chosen:
    named, chosen = _parse(given), Chosen()
    if unknown := [name for name in named if name not in [host.name for host in hosts]]:
        known = formatting.some([host.name for host in hosts])
        raise click.UsageError(f"{given} names {unknown[0]}, which is not among the hosts: {known}")
    for host in hosts:
        slots, picked = range(host.slots or 0), named.get(host.name)
        if not picked:
            if keeps == (picked is not None):
                chosen.append((host, slots))
        elif slots and max(picked) not in slots:
            raise click.UsageError(
                f"{given}: {host.name} has no slot {max(picked)}; its slots go from 0 to {slots[-1]}"
            )
        elif not keeps and not slots:
            raise click.UsageError(
                f"{given}: it is not known how many slots {host.name} has; name those to use, by --include"
            )
        elif left := sorted(picked if keeps else set(slots) - picked):
            chosen.append((host, left))
    if not chosen:
        raise click.UsageError(f"{given} leaves no slot to run on")
    return chosen


def _parse(given: ForeignArg) -> dict[str, set[int]]:
    named: dict[str, set[int]] = {}
    for part in given.value.replace(" ", "").split("@"):
        if not (match := re.fullmatch(r"([\w.-]+)(?::([0-9]{1,4}(?:,[0-9]{1,4})*))?", part)):
            given.reject("hosts with or without slots, such as localhost:0,2 or node0@node1:0,2")
        named.setdefault(match[1], set()).update(map(int, match[2].split(",")) if match[2] else ())
    return named
