"""The list of this host's checks, what goes into them, and what comes out. Both travel as JSON."""

from __future__ import annotations

from dataclasses import field

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.findings import Check, Status


@dataclass(frozen=True)
class Setting:
    """What a job on this host would use."""

    nproc: int = 1
    device: str = "cpu"  # "cpu", "gpu" or "xpu"
    environment: dict[str, str] | None = field(default=None, repr=False)  # the ranks'; None for ours
    store: str | None = None  # its URL; None if the job would start a store of its own
    token: str | None = field(default=None, repr=False)
    address: str | None = None  # the one that this node advertises
    log_dir: str | None = None
    time_limit: float = 20.0  # seconds
    python: str = ""  # the ranks' interpreter; "" for ours


@dataclass(frozen=True)
class HostReport:
    checks: list[Check]
    versions: dict[str, str] = field(default_factory=dict)  # of Python, packages, drivers and libraries
    compute: float | None = None  # higher is faster; it means something only beside the peers'


@dataclass(frozen=True)
class CheckResult:
    status: Status
    detail: str
    fix: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    compute: float | None = None
    timed_out: bool = False  # it fails only for that, which the host's load may explain


@dataclass(frozen=True)
class CheckSpec:
    name: str
    function: (
        str  # "module.function" in this package, from a Setting to a CheckResult; its process imports it
    )
    if_stuck: str  # the fix when it hangs or crashes
    quick: bool = True
    after: tuple[str, ...] = ()  # checks that it would disturb
    linux_only: bool = False


_KERNEL = "look for stuck processes and errors: `ps -eo stat,pid,cmd | grep ^D`, `dmesg -T | tail`"
_MOUNT = "look for a file system that does not answer: `findmnt -t nfs,nfs4,lustre`, `dmesg -T | tail`"
_DRIVER = "see whether nvidia-smi, amd-smi or xpu-smi answers, and `dmesg -T`; reboot the host if not"
_RESOLVER = 'mend the servers in /etc/resolv.conf, or: echo "127.0.1.1 $(hostname)" | sudo tee -a /etc/hosts'
_STORE = "see that the store's process runs, and that no firewall drops it"
_LOADER = "see which library it stops in: LD_DEBUG=libs LD_DEBUG_OUTPUT=loader dlaunch health-check"
RERUN_ALL_REDUCE = (
    "see the library's own account: NCCL_DEBUG=INFO UCX_LOG_LEVEL=info "
    "dlaunch --nproc 2 --stall-warn 10s -m dlaunch.launcher.health.host.all_reduce"
)


def checks_for(setting: Setting, *, quick: bool) -> list[CheckSpec]:
    """In the order in which to show them."""
    on_device = setting.device != "cpu"
    # Ours must not be the memory that others hold, and a GPU may admit only one process at a time.
    before_compute = ("accelerators",) if on_device else ()
    before_all_reduce = ("shared-memory", *(("compute",) if on_device else ()))
    checks = [
        CheckSpec("cpu", "resources.cpu", _KERNEL),
        CheckSpec("memory", "resources.memory", _KERNEL, linux_only=True),
        CheckSpec("shared-memory", "storage.shared_memory", _KERNEL, linux_only=True),
        CheckSpec("fast-collectives", "storage.fast_collectives", _KERNEL, quick=False),
        CheckSpec("disk", "storage.disk", _MOUNT),
        CheckSpec("open-files", "resources.open_files", _KERNEL),
        CheckSpec("locked-memory", "resources.locked_memory", _KERNEL, linux_only=True),
        CheckSpec("name-resolution", "networking.name_resolution", _RESOLVER),
        CheckSpec("interfaces", "networking.interfaces", _KERNEL),
        CheckSpec("infiniband", "networking.infiniband", _KERNEL, linux_only=True),
        CheckSpec("python", "libraries.python", _MOUNT, quick=False),
        CheckSpec("mpi", "libraries.mpi", _LOADER, quick=False),
        CheckSpec("device-library", "libraries.device_library", _LOADER, quick=False),
        CheckSpec("accelerators", "accelerators.accelerators", _DRIVER, quick=on_device),
        CheckSpec("store", "networking.store", _STORE),
        CheckSpec(
            "all-reduce", "local_job.all_reduce", RERUN_ALL_REDUCE, quick=False, after=before_all_reduce
        ),
        CheckSpec("compute", "compute.compute", _DRIVER if on_device else _KERNEL, False, before_compute),
    ]
    return [check for check in checks if check.quick or not quick]
