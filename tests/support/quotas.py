"""A control group of the kernel's CPU controller, of either version."""

import contextlib
import os
import tempfile
from pathlib import Path

from dlaunch.launcher import cgroups
from support import needs
from support.jobs import eventually

PERIOD = 100_000  # the kernel's default, in microseconds


@contextlib.contextmanager
def control_group(cpus=None):
    """The folder of a new group, inside ours, with a quota of so many CPUs. Its processes must end first."""
    needs.root()
    parent = next(cgroups.folders("cpu"), None)
    if not parent or not os.access(parent, os.W_OK):
        needs.lacking("a CPU controller in which to make a control group")
    group = Path(tempfile.mkdtemp(prefix="dlaunch-test-", dir=parent))
    try:
        if not (group / "cpu.max").exists() and not (group / "cpu.cfs_quota_us").exists():
            needs.lacking("a CPU controller that is enabled for child groups")
        if cpus:
            name = "cpu.max" if (group / "cpu.max").exists() else "cpu.cfs_quota_us"
            (group / name).write_text(str(int(cpus * PERIOD)))
        yield group
    finally:
        eventually(lambda: _removed(group), what=f"the removal of {group}")


def show_control_groups(host):
    """A pretend host's own /sys hides them."""
    host.sh("""
        umount /sys
        mkdir /dev/shm/groups
        mount --rbind /sys/fs/cgroup /dev/shm/groups
        mount -t sysfs none /sys
        mount --move /dev/shm/groups /sys/fs/cgroup
        rmdir /dev/shm/groups
    """)


def _removed(group):
    with contextlib.suppress(OSError):
        group.rmdir()
    return not group.exists()
