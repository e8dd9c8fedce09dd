"""The ranks' environment: what the frameworks, MPI and dlaunch itself expect of a launcher."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import field
from importlib.util import find_spec

from dlaunch.collectives import library_settings, network
from dlaunch.collectives.device import amd
from dlaunch.collectives.environment import (
    CHECK_COLLECTIVES,
    CPU_EXPLAINED,
    NODE_MARK,
    PREFIX,
    JobEnvironment,
)
from dlaunch.collectives.mpi_owner import is_pmix_identity
from dlaunch.launcher import cgroups
from dlaunch.launcher.child.channel import PMI_FD
from dlaunch.launcher.child.hooks import jax_cluster
from dlaunch.launcher.config import rank_aliases, role
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.store.address import join_host_port
from dlaunch.store.relay.caller import RelayAccess, world_id

# The kernel's limit on one environment string, less room for the name.
LONGEST_VALUE = 128 * 1024 - 64

IDENTITY = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE"),
    *("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"),
    *("PADDLE_MASTER", "PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_RANK", "PADDLE_LOCAL_SIZE"),
    *("PADDLE_RANK_IN_NODE", "PADDLE_NNODES", "FLAGS_selected_gpus", "FLAGS_selected_xpus"),
    *("PMI_FD", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID", "PMIX_RANK", "PMIX_NAMESPACE"),
    *("JAX_COORDINATOR_ADDRESS", jax_cluster.MARK),
)
# Without the parts slowest to set up. Memory events serve a fabric's registrations, and take 40 ms to hook.
_IDLE_UCX = {"UCX_TLS": "^posix", "UCX_MODULES": "^ib,rdmacm", "UCX_MEM_EVENTS": "no"}
# By the devices' library. Intel's devices are a plug-in's business in Paddle.
_PADDLE_BACKENDS = {"": "gloo", "nccl": "nccl", "rccl": "nccl", "bkcl": "bkcl"}
_OTHER_LAUNCHERS = (PREFIX, "PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_")
# In /dev, of accelerators that Accelerate drives and we do not list: AMD without its topology, Gaudi and TPU,
# Ascend, Trainium, Cambricon, Moore Threads, Tecorigin, and any GPU under WSL.
_OTHER_ACCELERATORS = ("kfd", "accel", "davinci", "neuron", "cambricon", "mtgpu", "tcaicard", "dxg")


def is_identity(name: str) -> bool:
    """Does this variable tell a process which rank of which job it is?"""
    return name in IDENTITY or name.startswith(_OTHER_LAUNCHERS) or is_pmix_identity(name)


def is_inside_a_job() -> bool:
    """A launch from within a rank inherits the variables that were meant for that rank's launcher."""
    return NODE_MARK in os.environ


def node_environment(config: JobConfig, node_id: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """What all ranks of all attempts share. It is in place before anything is preloaded."""
    env = {name: value for name, value in inherited.items() if not is_identity(name)}
    if config.roles:  # the rest depends on the role
        return {**env, **config.env, NODE_MARK: node_id}
    if (config.nproc > 1 or config.rendezvous.max_nodes > 1) and _only_the_cpu_is_meant(config, inherited):
        env.setdefault("ACCELERATE_USE_CPU", "true")  # or Accelerate makes each rank a world of one
    if config.device_notice:
        env[CPU_EXPLAINED] = "1"
    env.update(config.env)
    # OpenBLAS, MKL, torch and Paddle all fall back on this one, so a more specific setting still wins.
    if not env.get("OMP_NUM_THREADS"):
        env["OMP_NUM_THREADS"] = str(max(1, cgroups.usable_cpus() // config.nproc))
    env.setdefault("PYTHONUNBUFFERED", "1")
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if backend := _PADDLE_BACKENDS.get(config.device_library):
        env.setdefault("PADDLE_DISTRI_BACKEND", backend)
    if config.device_library == "oneccl":
        # Intel's wheels put libfabric's providers on no path. It looks only once, and Intel's MPI starts it.
        providers = os.path.join(os.path.dirname(os.path.dirname(config.program.python)), "lib", "libfabric")
        if os.path.isdir(providers):
            env.setdefault("FI_PROVIDER_PATH", providers)
    if _ucx_is_idle(config, env):
        env |= _IDLE_UCX
    if config.check_collectives:
        env[CHECK_COLLECTIVES] = "1"
    env[NODE_MARK] = node_id
    return env


def role_environment(config: JobConfig, inherited: Mapping[str, str]) -> dict[str, str]:
    """What all ranks of a role have beyond their node's variables."""
    env = node_environment(config, "", inherited)
    del env[NODE_MARK]
    return {name: value for name, value in env.items() if name in config.env or value != inherited.get(name)}


def unchecked_calls(config: JobConfig) -> str:
    """What `--check-collectives` cannot see. torch's own back ends are checked by the runner."""
    unchecked = "plain MPI (mpi4py), Paddle's and JAX's collectives, or sends and receives on gloo and NCCL"
    if config.program.is_python:
        return f"--check-collectives checks dlaunch's and torch's collectives. It cannot check {unchecked}"
    return (
        f"--check-collectives checks only dlaunch's own communicators in {config.program.target}, which is "
        f"not a Python script. It cannot check torch's own back ends there, {unchecked}"
    )


def _ucx_is_idle(config: JobConfig, env: Mapping[str, str]) -> bool:
    """The preloaded MPICH starts it, but within a node uses shared memory of its own."""
    is_preloaded = bool(config.preload.modules and config.preload.libraries)
    is_plain = config.device == "cpu" and not any(name.startswith("UCX_") for name in env)
    if not (is_preloaded and is_plain) or config.rendezvous.max_nodes > 1 or network.has_fabric():
        return False
    return library_settings.with_files(env).keys().isdisjoint(_IDLE_UCX)


def _only_the_cpu_is_meant(config: JobConfig, inherited: Mapping[str, str]) -> bool:
    """Where there are devices, though too few for us, the script may well share them."""
    if config.device != "cpu" or config.leaves_devices or "PJRT_DEVICE" in {**inherited, **config.env}:
        return False
    listed = "kfd" if os.path.isdir(amd.KFD) else ""  # every Ryzen laptop has it
    return not any(name.startswith(_OTHER_ACCELERATORS) and name != listed for name in os.listdir("/dev"))


@dataclass(frozen=True)
class AttemptFacts:
    """What is known of an attempt on this node, beyond its assignment."""

    store_url: str
    key_prefix: str
    shm_prefix: str
    ports: list[int]  # one for each local rank
    endpoints: str  # of all ranks; empty when too long for the environment
    interfaces: dict[str, str]
    roles: Mapping[str, role.RoleAddresses] = field(default_factory=dict)
    relay_port: int = 0
    relay_token: str = ""


def rank_environment(
    config: JobConfig, assignment: Assignment, facts: AttemptFacts, local_rank: int
) -> dict[str, str]:
    rank, size = assignment.first_rank + local_rank, assignment.world_size
    endpoint = join_host_port(assignment.address, facts.ports[local_rank])
    torch_port, paddle_port = assignment.master_ports
    first_in_role, role_size = assignment.in_role or (assignment.first_rank, size)
    world = world_id(facts.key_prefix)
    relay = RelayAccess(facts.relay_port, world, local_rank, config.nproc, assignment.first_rank, size)
    job = JobEnvironment(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=config.nproc,
        endpoint=endpoint,
        store_url=facts.store_url,
        token=config.store.token,
        key_prefix=facts.key_prefix,
        shm_prefix=facts.shm_prefix,
        device=config.device,
        layout=assignment.layout,
        relay=str(relay),
        relay_token=facts.relay_token,
    )
    env = {
        **job.variables(),
        **facts.interfaces,
        **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), rank),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), size),
        **dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), local_rank),
        "PADDLE_LOCAL_SIZE": config.nproc,
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), assignment.node_rank),
        **dict.fromkeys(("GROUP_WORLD_SIZE", "PADDLE_NNODES"), assignment.nnodes),
        "ROLE_NAME": config.role or "default",
        "ROLE_RANK": first_in_role + local_rank,
        "ROLE_WORLD_SIZE": role_size,
        "MASTER_ADDR": config.master_address or assignment.master_address,
        "MASTER_PORT": config.master_port or torch_port,
        "TORCHELASTIC_RUN_ID": config.job_id,
        "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
        "TORCHELASTIC_MAX_RESTARTS": config.rendezvous.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        # One port for the two, since no job is coordinated by both.
        **dict.fromkeys(
            ("PADDLE_MASTER", "JAX_COORDINATOR_ADDRESS"),
            join_host_port(assignment.master_address, paddle_port),
        ),
        "PADDLE_CURRENT_ENDPOINT": endpoint,
    }
    if config.device != "cpu":
        env[f"FLAGS_selected_{config.device}s"] = local_rank
    if facts.endpoints:
        env["PADDLE_TRAINER_ENDPOINTS"] = facts.endpoints
    texts = {name: str(value) for name, value in env.items()}
    if spec := config.spec:
        own = spec.endpoints[rank] if spec.endpoints and spec.name == config.role else endpoint
        texts |= role.variables(spec, own, facts.roles, assignment.run)
    texts |= rank_aliases.variables(config.rank_aliases, assignment, local_rank, config.nproc)
    if size > 1 and not config.program.is_python and find_spec("jax"):
        texts.update(jax_cluster.variables(texts))  # no runner is there to see the import
    return {name: text for name, text in texts.items() if name not in config.withheld}


def pmi_variables(assignment: Assignment, local_rank: int, nproc: int) -> dict[str, str]:
    numbers = {
        "PMI_FD": PMI_FD,
        "PMI_RANK": assignment.first_rank + local_rank,
        "PMI_SIZE": assignment.world_size,
    }
    numbers |= {"MPI_LOCALRANKID": local_rank, "MPI_LOCALNRANKS": nproc}
    return {name: str(number) for name, number in numbers.items()}
