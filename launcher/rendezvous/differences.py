"""Warnings of what differs between an attempt's nodes, and probably should not."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.rendezvous.messages import Node

POSITIONAL = "the script's argument list"  # in `Node.options`: the words that belong to no option
_OPTIONS_SHOWN, _VALUES_SHOWN = 5, 4


def warnings(nodes: Sequence[Node]) -> list[str]:
    """`nodes` are in the order of their node ranks. Each of torchrun's roles may run something else."""
    roles = dict.fromkeys(node.role for node in nodes)
    return [text for role in roles for text in _warnings([node for node in nodes if node.role == role])]


def _warnings(nodes: Sequence[Node]) -> list[str]:
    found = []
    for name in sorted({name for node in nodes for name in node.versions}):
        if len(set(values := [node.versions.get(name, "none") for node in nodes])) > 1:
            found.append(_describe(name, values, nodes))
    options = {}
    for name in sorted({name for node in nodes for name in node.options}):
        values = [node.options.get(name, "unset") for node in nodes]
        if len(set(values)) > 1 and not _follows_the_node(name, values, nodes):
            options[name] = values
    names = list(options)
    found += [_describe(name, options[name], nodes) for name in names[:_OPTIONS_SHOWN]]
    if rest := names[_OPTIONS_SHOWN:]:
        found.append(f"warning: these differ between nodes too: {formatting.some(rest)}")
    return found


def _describe(name: str, values: Sequence[str], nodes: Sequence[Node]) -> str:
    hosts: dict[str, list[str]] = {}
    for value, node in zip(values, nodes, strict=True):
        hosts.setdefault(value, []).append(node.host)
    groups = [f"{value or 'empty'} on {formatting.some(names, limit=3)}" for value, names in hosts.items()]
    return f"warning: {name} differs between nodes: {'; '.join(groups[:_VALUES_SHOWN])}"


def _follows_the_node(name: str, values: Sequence[str], nodes: Sequence[Node]) -> bool:
    """The values differ only by each node's own name, address or rank, as in `--out logs/node3`."""
    marks = [[node.host for node in nodes], [node.host.partition(".")[0] for node in nodes]]
    marks.append([node.address for node in nodes])
    # On two nodes, an option's 0 and 1 are as likely to be off and on.
    if name == POSITIONAL or len(nodes) > 2 or not values[0].isdecimal():
        marks.append(
            [str(at if node.claimed_rank is None else node.claimed_rank) for at, node in enumerate(nodes)]
        )
    return any(_differ_only_by(values, own) for own in marks)


def _differ_only_by(values: Sequence[str], marks: Sequence[str]) -> bool:
    """One node's value, with each node's mark in the place of its own, gives them all."""
    # Any one node's mark may also occur by chance, as in the 1 of `run1/shard-1`.
    for value, mark in [(values[0], marks[0]), (values[-1], marks[-1])]:
        pieces = re.split(rf"(?<!\d)(?<!\d\.){re.escape(mark)}(?!\.?\d)", value)
        if mark and all(own.join(pieces) == theirs for theirs, own in zip(values, marks, strict=True)):
            return True
    return False
