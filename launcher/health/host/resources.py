"""Cores, memory and the limits on a process."""

from __future__ import annotations

import os
import re
import resource

from dlaunch.collectives import network
from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.failure.memory import memory_limit
from dlaunch.launcher.health.host.checks import CheckResult, Setting

# For each rank: what Python with NumPy takes, and what it takes with a framework.
_LEAST_MEMORY, _MODEST_MEMORY = 64 << 20, 256 << 20
_LEAST_FILES, _USUAL_FILES = 256, 1024
_RDMA_LOCKED_MEMORY = 1 << 30


def cpu(setting: Setting) -> CheckResult:
    usable, quota = cgroups.usable_cpus(), cgroups.cpu_quota()
    allowed, present = cgroups.allowed_cpus(), os.cpu_count() or 1
    detail = formatting.count(usable, "usable core") + (f" of {present}" if usable < present else "")
    detail += f" (a cgroup's quota is {quota:g})" if quota else ""
    if setting.nproc <= usable:
        return CheckResult("ok", detail)
    fix = f"use --nproc {usable}"
    if quota and quota < allowed:
        fix += f", or raise the quota: docker run --cpus {setting.nproc}, or the pod's limits.cpu"
    elif allowed < present:
        fix += f", or ask for more cores: srun --cpus-per-task {setting.nproc}, or a wider taskset"
    return CheckResult("warn", f"{detail} for {setting.nproc} ranks, which will take turns", fix)


def memory(setting: Setting, proc: str = "/proc") -> CheckResult:
    counters = read_kernel_file(proc, "meminfo")
    free, total = (1024 * _counter(counters, name) for name in ("MemAvailable:", "MemTotal:"))
    if not total:
        return CheckResult("skip", f"{proc}/meminfo cannot be read")
    detail = f"{formatting.size(free)} free of {formatting.size(total)}"
    fix = "end what holds it (`ps -eo rss,pid,user,cmd --sort=-rss | head`), or lower --nproc"
    limit, folder = memory_limit()
    if limit and (room := max(0, limit - _held(folder))) < free:
        free = room
        detail = f"{formatting.size(room)} free under a cgroup's limit of {formatting.size(limit)}"
        fix = "raise the limit (docker run --memory, sbatch --mem, the pod's limits.memory), or lower --nproc"
    if free >= _MODEST_MEMORY * setting.nproc:
        return CheckResult("ok", detail)
    detail += f", too little for {formatting.count(setting.nproc, 'rank')}"
    return CheckResult("fail" if free < _LEAST_MEMORY * setting.nproc else "warn", detail, fix)


def _held(folder: str) -> int:
    """What a cgroup uses, less the cache that it would give back."""
    used = read_kernel_file(folder, "memory.current") or read_kernel_file(folder, "memory.usage_in_bytes")
    counters = read_kernel_file(folder, "memory.stat")
    cache = sum(
        _counter(counters, f"total_{name}") or _counter(counters, name)
        for name in ("active_file", "inactive_file")
    )
    return max(0, int(used or 0) - cache)


def _counter(counters: str, name: str) -> int:
    match = re.search(rf"^{name} +(\d+)", counters, re.MULTILINE)
    return int(match[1]) if match else 0


def open_files(setting: Setting) -> CheckResult:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft >= _USUAL_FILES:
        return CheckResult("ok", f"a rank may open {soft}")
    fix = f"ulimit -n {min(hard, 65536)}" if hard >= _USUAL_FILES else _raising("nofile", "65536")
    detail = f"a rank may open only {soft}, and its sockets and data loaders count"
    return CheckResult("fail" if soft < _LEAST_FILES else "warn", detail, fix)


def locked_memory(setting: Setting, sysfs: str = "/sys/class") -> CheckResult:
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY:
        return CheckResult("ok", "unlimited")
    if soft >= _RDMA_LOCKED_MEMORY:
        return CheckResult("ok", formatting.size(soft))
    if "ACTIVE" not in network.rdma_ports(sysfs).values():
        return CheckResult("ok", f"{formatting.size(soft)}, which is enough without RDMA")
    fix = "ulimit -l unlimited" if hard == resource.RLIM_INFINITY else _raising("memlock", "-1")
    return CheckResult(
        "warn", f"only {formatting.size(soft)}, and RDMA must lock every buffer that it sends", fix
    )


def _raising(limit: str, value: str) -> str:
    return (
        f"put `* - {limit} {value}` in /etc/security/limits.conf and log in again; "
        f"in a container, docker run --ulimit {limit}={value}"
    )
