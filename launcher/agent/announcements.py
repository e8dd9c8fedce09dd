"""What a node says as an attempt begins."""

from __future__ import annotations

import os
from collections.abc import Iterator

from dlaunch.launcher import formatting
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.config import rank_env
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.events import AttemptStarted, Event, Notice
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.rendezvous.roles import RolePart


def announcements(services: AgentServices, attempt: Attempt) -> Iterator[Event]:
    config, assignment, first = services.config, attempt.assignment, attempt.worlds[0].config
    preloaders = map(services.spawner.preloader_of, attempt.worlds[0].configs)
    yield AttemptStarted(
        config.job_id,
        assignment.attempt,
        assignment.world_size,
        assignment.nnodes,
        first.device,
        services.env["OMP_NUM_THREADS"],
        list(dict.fromkeys(name for each in preloaders for name in each.packages)),
        assignment.node_rank,
        [number for world in attempt.worlds for number in world.numbers],
        [_describe_role(services, assignment, part) for part in assignment.roles],
        attempt.names,
    )
    yield from map(Notice, config.hints if config.roles else ())
    yield from map(Notice, attempt.remarks)
    for world in attempt.worlds:
        yield from _device_notice(world)
        yield from map(Notice, _remarks(services, world))


def _describe_role(services: AgentServices, assignment: Assignment, part: RolePart) -> str:
    own, config = assignment.of_role(part), services.config.of_role(part.name)
    words = [formatting.count(own.world_size, "rank")]
    if own.nnodes < assignment.nnodes:
        words[0] += f" on {formatting.count(own.nnodes, 'node')}"
    if part.node_rank >= 0:  # other nodes choose for themselves
        preloaded = services.spawner.preloader_of(config).packages
        words += [config.device, *([f"preloaded {', '.join(preloaded)}"] if preloaded else ())]
    return f"{part.name} ({', '.join(words)})"


def _device_notice(world: World) -> Iterator[Notice]:
    """srun gathers the nodes' output, so there only the first that has one speaks."""
    is_echo = world.assignment.is_cpu_explained and "SLURM_STEP_NODELIST" in os.environ
    if (text := world.config.device_notice) and not is_echo:
        yield Notice(text, topic=text.partition(":")[0])


def _remarks(services: AgentServices, world: World) -> Iterator[str]:
    yield from filter(None, world.config.hints)
    for config in world.configs:
        yield from _of_program(services, world, config)


def _of_program(services: AgentServices, world: World, config: JobConfig) -> Iterator[str]:
    name = config.program.name if world.config.programs else world.role
    preloader, whose = services.spawner.preloader_of(config), name and f" for {name}"
    if config.check_collectives and world.assignment.attempt == 0:
        yield rank_env.unchecked_calls(config)
    if preloader.problem and (config.verbose or not config.preload.auto):
        dropped = [name for name in preloader.choice.packages if name not in preloader.packages]
        yield f"not preloading {', '.join(dropped)}{whose}: {preloader.problem}"
    elif config.verbose or not (config.preload.auto or config.preload.modules):  # named in vain
        yield f"preloading {'stops' if preloader.packages else 'nothing'}{whose}: {preloader.choice.reason}"
