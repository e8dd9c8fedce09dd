"""What a node tells the others about itself, so that differences show before they do harm."""

from __future__ import annotations

import os
import sys
import zlib
from dataclasses import replace

from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.launcher import formatting
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.rendezvous.messages import Node

_LIBRARIES = (
    *("dlaunch", "numpy", "torch", "paddlepaddle", "paddlepaddle_gpu", "mpi4py", "mpich", "jax"),
    *("nvidia_nccl_cu12", "nvidia_nccl_cu13"),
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
        "--device": f"{config.device} ({config.device_library})" if config.device_library else config.device,
        UNIFIED_COMM: str(config.unified_comm).lower(),
    }
    if rendezvous.state_dir:
        settings["--state-dir"] = "given"
    if config.master_port:
        settings["--master-port"] = str(config.master_port)
    node = Node(node_id, os.uname().nodename, config.nproc, config.node_rank, settings=settings)
    return (
        node
        if rendezvous.max_nodes == 1
        else replace(node, versions=_versions(config), options=_options(config))
    )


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
