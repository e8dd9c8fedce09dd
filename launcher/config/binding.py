"""Works `--bind` into a job: its accelerators' places, its thread count, and whether ranks can be forked."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dlaunch.collectives.device.inventory import take_inventory
from dlaunch.launcher.binding import crowding, topology
from dlaunch.launcher.binding.node import NodeBinding
from dlaunch.launcher.binding.plan import Near
from dlaunch.launcher.child import system
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.preload import Preload
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.config.roles.devices import placements

_THREADS = "OMP_NUM_THREADS"


def with_binding(config: JobConfig, request: LaunchRequest, given: Mapping[str, str]) -> JobConfig:
    """`given` are the variables of --env."""
    if not system.IS_LINUX:
        hint = f"warning: binding ranks needs Linux, so the job runs without --bind {request.bind}"
        return replace(config, hints=(*config.hints, hint))
    near = {
        each.role_name: _near(each, {**os.environ, **each.env}, max((each.nproc, *_by_node(each))))
        for each in config.roles or [config]
    }
    own = [node for nodes in near.values() for node in nodes]

    def ranks_of(slots: Sequence[int]) -> list[Near]:
        env = {**os.environ, **config.env}
        nodes = (_near(config, env, size) if size and not config.roles else own for size in slots)
        return [node for each in nodes for node in each]

    before, after = map(ranks_of, request.neighbours)
    binding = NodeBinding(
        request.bind,
        near,
        before,
        after,
        cores_per_rank=request.cores_per_rank,
        only_cpus=request.only_cpus,
        sets_threads=not {**os.environ, **given}.get(_THREADS),
    )
    # Libraries read the count as the fork server loads them, so all ranks and attempts have the same.
    cpus_each = min(binding.plan(sizes).cpus_each for sizes in _sizes(config))
    binding = replace(binding, is_crowded=not cpus_each)
    threads = {_THREADS: str(max(1, cpus_each))} if binding.sets_threads else {}
    roles = tuple(_bound(role, binding, {} if _has_threads(role) else threads) for role in config.roles)
    return replace(_bound(config, binding, threads), roles=roles)


def of_spawned_world(config: JobConfig, env: Mapping[str, str]) -> JobConfig:
    """Its parents may hold every core, so it shares the node's out anew. `config` has their binding."""
    assert config.binding
    near = {config.role_name: _near(config, env, config.nproc)}
    binding = NodeBinding(config.binding.mode, near, only_cpus=config.binding.only_cpus)
    binding = replace(binding, sets_threads=config.binding.sets_threads and not _has_threads(config))
    cpus_each = binding.plan({config.role_name: config.nproc}).cpus_each
    threads = {_THREADS: str(max(1, cpus_each))} if binding.sets_threads else {}
    programs = tuple(replace(each, env=each.env | threads) for each in config.programs)
    return replace(config, binding=binding, programs=programs)


def _near(config: JobConfig, env: Mapping[str, str], count: int) -> list[Near]:
    devices = () if config.device == "cpu" else take_inventory(env, config.device).devices
    nodes: list[Near] = [topology.numa_node_of(device.pci_address) for device in devices[:count]]
    return nodes + [None] * (count - len(nodes))


def _by_node(config: JobConfig) -> tuple[int, ...]:
    return config.spec.by_node if config.spec else ()


def _has_threads(config: JobConfig) -> bool:
    return bool(config.spec and any(pair.startswith(f"{_THREADS}=") for pair in config.spec.env))


def _sizes(config: JobConfig) -> Iterator[dict[str, int]]:
    """Each set of ranks that this node may be given, by role."""
    if not config.roles:
        yield {config.role_name: config.nproc}
        return
    rendezvous = config.rendezvous
    for sizes in filter(any, placements(rendezvous.roles, rendezvous.min_nodes, rendezvous.max_nodes)):
        yield {role.name: size for role, size in zip(rendezvous.roles, sizes, strict=True)}


def _bound(config: JobConfig, binding: NodeBinding, threads: dict[str, str]) -> JobConfig:
    env = {**os.environ, **config.env}
    return replace(
        config,
        binding=binding,
        env=config.env | threads,
        role_env=config.role_env | threads if config.spec else config.role_env,
        preload=_preload(config.preload, env),
        programs=tuple(
            replace(each, preload=_preload(each.preload, env | each.env)) for each in config.programs
        ),
    )


def _preload(choice: Preload, env: Mapping[str, str]) -> Preload:
    """OpenMP lists its places as it is loaded. A forked rank's threads would go to the fork server's."""
    if (choice.modules or choice.learns) and (variables := crowding.pinning_variables(env)):
        reason = f"with {variables}, OpenMP must be loaded after the rank is bound"
        return Preload(auto=choice.auto, reason=reason)
    return choice
