"""Gives the ranks of an attempt, or of a spawned world, their CPUs and memory."""

from __future__ import annotations

from collections.abc import Sequence

from dlaunch.launcher.agent.world import World
from dlaunch.launcher.rank_names import RankNames


def bind_ranks(worlds: Sequence[World], host: str) -> list[str]:
    """Before they start. Returns what the user is to be told."""
    config = worlds[0].config
    if not config.binding:
        return ["no rank is bound to cores; --bind cores does that"] if config.report_bindings else []
    plan = config.binding.plan({world.config.role_name: len(world.numbers) for world in worlds})
    remarks, names, bindings = (
        [f"warning: {text}" for text in plan.warnings],
        RankNames.of(worlds),
        iter(plan.ranks),
    )
    for world in worlds:
        world.bindings = {number: next(bindings) for number in world.numbers}
        for number, own in world.bindings.items() if config.verbose or config.report_bindings else ():
            remarks.append(f"{names.describe(number)} on {host} is bound to {own}")
    return remarks
