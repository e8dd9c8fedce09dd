"""What goes into the examination of one host, and what comes out. Both travel as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlaunch.launcher.health.findings import Check


@dataclass(frozen=True)
class Setting:
    """What a job on this host would use."""

    nproc: int = 1
    device: str = "cpu"  # "cpu", "gpu" or "xpu"
    environment: dict[str, str] | None = field(
        default=None, repr=False
    )  # the ranks'; None for this process's
    store: str | None = None  # its URL; None if the job would start a store of its own
    token: str | None = field(default=None, repr=False)
    address: str | None = None  # the one that this node advertises
    log_dir: str | None = None
    time_limit: float = 20.0  # seconds


@dataclass(frozen=True)
class HostReport:
    checks: list[Check]
    versions: dict[str, str] = field(default_factory=dict)  # of Python, packages, drivers and libraries
    compute: float | None = None  # higher is faster; it means something only beside the peers'
