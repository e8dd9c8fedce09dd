"""Room in /dev/shm and on the disks that a job writes to."""

from __future__ import annotations

import os
import tempfile

from dlaunch.collectives.engines.shm import capacity
from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.checks import CheckResult, Setting

_MIB = 1 << 20
_SHM = capacity.FOLDER
# What the libraries map before any data loader does: for the node, then for each rank.
_SHM_BASE, _SHM_CPU_RANK, _SHM_DEVICE_RANK = 32 * _MIB, 8 * _MIB, 32 * _MIB
_MODEST_SHM = 256 * _MIB
_LEAST_DISK, _MODEST_DISK = 16 * _MIB, 512 * _MIB
_ENLARGE = (
    "sudo mount -o remount,size=8G /dev/shm; in a container, docker run --shm-size 8g, "
    "or an emptyDir with `medium: Memory` on /dev/shm"
)


def shared_memory(setting: Setting) -> CheckResult:
    if problem := _unwritable(_SHM):
        return CheckResult(
            "fail", problem, "sudo mkdir -p /dev/shm && sudo mount -t tmpfs -o mode=1777 shm /dev/shm"
        )
    free, total = _room(_SHM)
    if not total:
        return CheckResult("ok", f"{_SHM} has no limit")
    needed = _SHM_BASE + setting.nproc * (_SHM_CPU_RANK if setting.device == "cpu" else _SHM_DEVICE_RANK)
    detail = f"{_SHM} has {formatting.size(free)} free of {formatting.size(total)}"
    if free >= (wanted := max(needed, _MODEST_SHM)):
        return CheckResult("ok", detail)
    fix = _ENLARGE if total < 2 * wanted else "remove what dead jobs have left there: ls -lhS /dev/shm"
    if free < needed:
        ranks = formatting.count(setting.nproc, "rank")
        return CheckResult(
            "fail", f"{detail}; a job of {ranks} needs {formatting.size(needed)} to start", fix
        )
    return CheckResult("warn", f"{detail}; data loaders that fill it die of SIGBUS", fix)


def fast_collectives(setting: Setting) -> CheckResult:
    if lack := capacity.extension_problem():
        fix = "install a C compiler and Python's headers (gcc, python3-dev), then reinstall dlaunch"
        return CheckResult(
            "warn", f"{lack}, so collectives on this host fall back to MPI, which is slower", fix
        )
    return CheckResult("ok", "the C extension loads")


def disk(setting: Setting) -> CheckResult:
    results = [_folder(os.environ.get("TMPDIR") or "/tmp", "TMPDIR", vital=False)]
    if folder := setting.log_dir:
        folder = os.path.abspath(folder)
        while not os.path.exists(folder):  # the job would make it
            folder = os.path.dirname(folder)
        results.append(_folder(folder, "--log-dir", vital=True))
    worst = min(results, key=lambda result: ("fail", "warn", "ok").index(result.status))
    return CheckResult(worst.status, "; ".join(dict.fromkeys(one.detail for one in results)), worst.fix)


def _folder(path: str, chosen_by: str, *, vital: bool) -> CheckResult:
    elsewhere = f"point {chosen_by} at another folder"
    if problem := _unwritable(path):  # Python has other places for temporary files
        return CheckResult("fail" if vital else "warn", problem, f"make it writable, or {elsewhere}")
    free, total = _room(path)
    if not total:
        return CheckResult("ok", f"{path} is writable")
    detail = f"{path} has {formatting.size(free)} free"
    if free >= _MODEST_DISK:
        return CheckResult("ok", detail)
    return CheckResult(
        "fail" if free < _LEAST_DISK else "warn", detail, f"make room in {path}, or {elsewhere}"
    )


def _unwritable(folder: str) -> str:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot make a file in {folder}: {error.strerror}"
    return ""


def _room(folder: str) -> tuple[int, int]:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
