"""The list of this host's checks, and what each one is."""

from __future__ import annotations

from dataclasses import dataclass, field

from dlaunch.launcher.health.findings import Status
from dlaunch.launcher.health.host.report import Setting


@dataclass(frozen=True)
class Reading:
    """What a probe found."""

    status: Status
    detail: str
    fix: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    compute: float | None = None


@dataclass(frozen=True)
class Probe:
    name: str
    function: str  # "module.function" in this package, from a Setting to a Reading; its process imports it
    if_stuck: str  # the fix when it hangs or crashes
    quick: bool = True
    after: tuple[str, ...] = ()  # probes that it would disturb
    linux_only: bool = False


_KERNEL = "look for stuck processes and errors: `ps -eo stat,pid,cmd | grep ^D`, `dmesg -T | tail`"
_MOUNT = "look for a file system that does not answer: `findmnt -t nfs,nfs4,lustre`, `dmesg -T | tail`"
_DRIVER = (
    "see whether the vendor's tool (nvidia-smi, xpu-smi) answers, and `dmesg -T`; reboot the host if not"
)
_RESOLVER = 'mend the servers in /etc/resolv.conf, or: echo "127.0.1.1 $(hostname)" | sudo tee -a /etc/hosts'
_LOADER = "see which library it stops in: LD_DEBUG=libs LD_DEBUG_OUTPUT=loader dlaunch health-check"
RERUN_ALL_REDUCE = (
    "see the library's own account: NCCL_DEBUG=INFO UCX_LOG_LEVEL=info "
    "dlaunch --nproc 2 --stall-warn 10s -m dlaunch.launcher.health.host.all_reduce"
)


def probes_for(setting: Setting, *, quick: bool) -> list[Probe]:
    """In the order in which to show them."""
    on_device = setting.device != "cpu"
    # Ours must not be the memory that others hold, and a GPU may admit only one process at a time.
    before_compute = ("accelerators",) if on_device else ()
    before_all_reduce = ("shared-memory", *(("compute",) if on_device else ()))
    probes = [
        Probe("cpu", "resources.cpu", _KERNEL),
        Probe("memory", "resources.memory", _KERNEL, linux_only=True),
        Probe("shared-memory", "storage.shared_memory", _KERNEL, linux_only=True),
        Probe("fast-collectives", "storage.fast_collectives", _KERNEL, quick=False),
        Probe("disk", "storage.disk", _MOUNT),
        Probe("open-files", "resources.open_files", _KERNEL),
        Probe("locked-memory", "resources.locked_memory", _KERNEL, linux_only=True),
        Probe("name-resolution", "networking.name_resolution", _RESOLVER),
        Probe("interfaces", "networking.interfaces", _KERNEL),
        Probe("infiniband", "fabric.infiniband", _KERNEL, linux_only=True),
        Probe("python", "libraries.python", _MOUNT, quick=False),
        Probe("mpi", "libraries.mpi", _LOADER, quick=False),
        Probe("device-library", "libraries.device_library", _LOADER, quick=False),
        Probe("accelerators", "accelerators.accelerators", _DRIVER, quick=on_device),
        Probe(
            "store", "store_access.store", "see that the store's process runs, and that no firewall drops it"
        ),
        Probe("all-reduce", "local_job.all_reduce", RERUN_ALL_REDUCE, quick=False, after=before_all_reduce),
        Probe("compute", "compute.compute", _DRIVER if on_device else _KERNEL, False, before_compute),
    ]
    return [probe for probe in probes if probe.quick or not quick]
