"""What a process is told: the launcher's variables, written and read in one place, and the kernel's files."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field

PREFIX = "DLAUNCH_ATTEMPT_"
# Set, in every rank, under --check-collectives.
CHECK_COLLECTIVES = PREFIX + "CHECK"
# Set where the launcher has said why the ranks run on the CPU.
CPU_EXPLAINED = PREFIX + "CPU_EXPLAINED"
# In every process of one node, so that they can be found even when their parents are gone.
NODE_MARK = PREFIX + "NODE"
# Set in the ranks of every job that dlaunch starts.
STORE_URL = PREFIX + "STORE"

# Under the attempt's keys: every rank's "host:port", comma-separated, in rank order.
ENDPOINTS_KEY = "endpoints"
# Under the attempt's keys: the part that `comm.store` shows to the user.
USER_KEYS = "user"
# Under the attempt's keys: the part behind `dlaunch.torch.store()`.
TORCH_KEYS = "torch"

_VARIABLES = {
    "rank": "RANK",
    "size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
    "endpoint": PREFIX + "ENDPOINT",
    "store_url": STORE_URL,
    "token": PREFIX + "TOKEN",
    "key_prefix": PREFIX + "KEYS",
    "shm_prefix": PREFIX + "SHM",
    "device": PREFIX + "DEVICE",
    "layout": PREFIX + "LAYOUT",
    "relay": PREFIX + "RELAY",
    "relay_token": PREFIX + "RELAY_TOKEN",
}


@dataclass(frozen=True)
class JobEnvironment:
    rank: int
    size: int
    local_rank: int
    local_size: int
    endpoint: str  # "host:port", reserved for this rank; bind it with SO_REUSEADDR
    store_url: str = field(repr=False)
    token: str = field(repr=False)  # empty when the store asks for none
    key_prefix: str  # job/run/attempt
    shm_prefix: str  # files in /dev/shm whose names start with this are removed with the attempt
    device: str  # "cpu", "gpu" or "xpu"
    layout: list[list[int]]  # [nodes, ranks on each] for each run of equal nodes; empty if not known
    relay: str = ""  # a `RelayAccess`, if the node relays the store
    relay_token: str = field(default="", repr=False)

    def variables(self) -> dict[str, str]:
        return {variable: str(getattr(self, name)) for name, variable in _VARIABLES.items()}

    @classmethod
    def current(cls) -> JobEnvironment | None:
        """This process's job, or None when dlaunch did not start it."""
        if STORE_URL not in os.environ:
            return None
        text = {name: os.environ.get(variable, "") for name, variable in _VARIABLES.items()}
        text["local_rank"] = text["local_rank"] or "0"  # Accelerate's single process goes without it
        rank, size, local_rank, local_size = (int(text.pop(name)) for name in list(_VARIABLES)[:4])
        layout = json.loads(text.pop("layout") or "[]")
        return cls(rank, size, local_rank, local_size, layout=layout, **text)


def read_kernel_file(*path: str) -> str:
    """One under /sys or /proc. Empty if this kernel lacks it, or a container hides it."""
    try:
        with open(os.path.join(*path), errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
