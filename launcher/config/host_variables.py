"""Variables that describe one host: they do not travel to the others, and may differ from theirs."""

from __future__ import annotations

import re

_HOST_SPECIFIC = re.compile(
    r"""HOST|HOSTNAME|HOME|USER|LOGNAME|SHELL|MAIL|PWD|OLDPWD|SHLVL|_|TMP|TEMP|TMPDIR
    |DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|KRB5CCNAME|TMUX|TMUX_PANE|STY|JOB_COMPLETION_INDEX
    |(SSH|DBUS|XDG_SESSION|XDG_RUNTIME|SLURM|SLURMD|PBS|LSB|KUBERNETES)_.*
    |.*_VISIBLE_(DEVICES|MODULES)|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR|GPU_DEVICE_ORDINAL
    |.*_(IFNAME|IFACE)|UCX_NET_DEVICES|NCCL_IB_HCA|NCCL_HOSTID|MPIR_CVAR_CH3_INTERFACE_HOSTNAME""",
    re.VERBOSE,
)


def is_host_specific(name: str) -> bool:
    return _HOST_SPECIFIC.fullmatch(name) is not None
