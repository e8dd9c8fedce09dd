"""What a node tells the others about itself, so that differences show before they do harm."""

from __future__ import annotations

import os
import sys
import zlib
from dataclasses import replace

from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.launcher import formatting
from dlaunch.launcher.config import redaction
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.rendezvous.messages import Node

_LIBRARIES = (
    *("dlaunch", "numpy", "torch", "paddlepaddle", "paddlepaddle_gpu", "mpi4py", "mpich", "jax"),
    *("nvidia_nccl_cu12", "nvidia_nccl_cu13", "rocm_sdk_core"),
)


def describe_node(config: JobConfig, node_id: str) -> Node:
    rendezvous = config.rendezvous
    settings = {
        "--nnodes": f"{rendezvous.min_nodes}:{rendezvous.max_nodes}"
        if rendezvous.elastic
        else str(rendezvous.max_nodes),
        "--max-restarts": str(rendezvous.max_restarts),
        "--node-timeout": formatting.duration(rendezvous.node_timeout),
        "--check-collectives": "on" if config.check_collectives else "off",
        "--preflight": "on" if rendezvous.preflight else "off",
        "--device": _device(config),
        UNIFIED_COMM: str(config.unified_comm).lower(),
    }
    if rendezvous.state_dir:
        settings["--state-dir"] = "given"
    if config.master_port:
        settings["--master-port"] = str(config.master_port)
    if config.programs:
        settings["-n"] = " : ".join(str(each.count) for each in config.programs)
    node = Node(node_id, os.uname().nodename, config.nproc, config.node_rank, settings=settings)
    if rendezvous.max_nodes == 1:
        return node
    on_cpu = [each for each in config.roles or [config] if each.device_notice]
    node = replace(node, why_cpu={each.role_name: each.device_notice for each in on_cpu})
    if config.roles:
        return _with_roles(node, config)
    versions, options = _versions(config), _options(config)
    for appnum, each in enumerate(config.per_program()[1:], 1):
        versions[f"program {appnum}"] = _versions(each)["the script"]
        options |= {f"{name} of program {appnum}": value for name, value in _options(each).items()}
    return replace(node, versions=versions, options=options, role=config.role)


def _with_roles(node: Node, config: JobConfig) -> Node:
    """Their placement and rules must be the same on all nodes. What they run may differ, as in any job."""
    settings = {name: value for name, value in node.settings.items() if name != "--device"}
    settings = {"--roles": ", ".join(role.role for role in config.roles), **settings}
    versions, options = dict[str, str](), dict[str, str]()
    for role in config.roles:
        assert role.spec
        for key in ("nproc", "nodes", "service", "wait_for_port", "restart", "endpoints"):
            settings[f"{role.role}.{key}"] = str(getattr(role.spec, key)).lower()[:200]
        settings[f"{role.role}.nodes"] = str(role.spec.nodes or "all")
        own = _versions(role)
        versions |= {f"the script of {role.role}": own.pop("the script"), **own}
        versions[f"{role.role}.env"] = (
            f"variables with the checksum {redaction.checksum(repr(sorted(role.spec.env)))}"
        )
        options |= {f"{name} of {role.role}": value for name, value in _options(role).items()}
    devices = {role.role: _device(role) for role in config.roles if not role.obstacle}
    return replace(node, settings=settings, versions=versions, options=options, devices=devices)


def _device(config: JobConfig) -> str:
    return f"{config.device} ({config.device_library})" if config.device_library else config.device


def _options(config: JobConfig) -> dict[str, str]:
    from dlaunch.launcher.agent.comparison import options_to_compare  # one node need not compile its patterns

    program = config.program
    if program.kind == "module" and program.target.startswith(
        "dlaunch."
    ):  # the health check compares for itself
        return {}
    return options_to_compare(program.arguments, {**os.environ, **config.env}, config.store.token)


def _versions(config: JobConfig) -> dict[str, str]:
    program = config.program
    checksum = 0
    for path in program.sources():
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    versions = {"the script": os.path.basename(program.target) + (f" ({checksum:08x})" if checksum else "")}
    if program.python == sys.executable:
        installed = installed_versions()
        versions["Python"] = sys.version.split()[0]
        versions.update((name, installed[name]) for name in _LIBRARIES if name in installed)
    return versions


def installed_versions() -> dict[str, str]:
    """From the names of the .dist-info folders: importlib.metadata costs tens of milliseconds."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for entry in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                versions.setdefault(name.lower(), version)
    return versions
