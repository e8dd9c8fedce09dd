"""A role as the user asked for it, and the variables that tell its ranks where every role is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Literal

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.roles import RoleShape
from dlaunch.store.address import split_host_port

MAX_ROLES = 32
PORT = "ROLE_PORT"
# The roles of Paddle's parameter-server launch.
PADDLE_SERVER, PADDLE_TRAINER = "server", "trainer"
_PADDLE_VARIABLES = (
    *("TRAINING_ROLE", "PADDLE_ROLE", "POD_IP", "PADDLE_PORT", "PADDLE_PSERVERS_IP_PORT_LIST"),
    *("PADDLE_GLOO_HTTP_ENDPOINT", "PADDLE_GLOO_FS_PATH"),
)


@dataclass(frozen=True)
class RoleSpec:
    # The keys of its table. None: as the job's option says.
    name: str
    command: tuple[str, ...]
    nproc: int = 1
    nodes: int = 0  # 0: all
    device: str | None = None
    env: tuple[str, ...] = field(default=(), repr=False)  # NAME=VALUE
    python: str | None = None
    preload: str | None = None
    service: bool = False
    wait_for_port: bool = False
    restart: Literal["job", "rank"] = "job"

    # These have no key.
    by_node: tuple[int, ...] = ()  # its ranks on each node, where those differ
    endpoints: tuple[str, ...] = ()  # by rank, where the user has chosen them
    log_path: str = ""  # in place of the job's
    paddle_role: str = ""  # its TRAINING_ROLE

    @property
    def shape(self) -> RoleShape:
        return RoleShape(self.name, self.nproc, self.nodes, self.by_node, self.wait_for_port)


@dataclass(frozen=True)
class RoleAddresses:
    """Of one role in one attempt."""

    size: int
    endpoints: str  # of its ranks; empty when too long for the environment
    spare: str  # a free "host:port" on the node of its rank 0


def endpoints_variable(role: str) -> str:
    return "ROLE_ENDPOINTS_" + role.upper().replace("-", "_")


def is_address_variable(name: str) -> bool:
    return name == PORT or name.startswith(endpoints_variable(""))


def variable_names(specs: Iterable[RoleSpec]) -> list[str]:
    """Those that differ between ranks or attempts."""
    names = (
        (PORT, endpoints_variable(spec.name), *(_PADDLE_VARIABLES if spec.paddle_role else ()))
        for spec in specs
    )
    return list(dict.fromkeys(name for each in names for name in each))


def variables(spec: RoleSpec, endpoint: str, roles: Mapping[str, RoleAddresses], run: str) -> dict[str, str]:
    """For the rank that is at `endpoint`. `run` tells the job from all others."""
    host, port = split_host_port(endpoint)
    env = {endpoints_variable(name): role.endpoints for name, role in roles.items() if role.endpoints}
    env[PORT] = str(port)
    if spec.paddle_role:
        servers, trainers = roles[PADDLE_SERVER], roles[PADDLE_TRAINER]
        env |= dict.fromkeys(("TRAINING_ROLE", "PADDLE_ROLE"), spec.paddle_role)
        env |= {
            "POD_IP": host,
            "PADDLE_PORT": str(port),
            "PADDLE_PSERVERS_IP_PORT_LIST": servers.endpoints,
            "PADDLE_TRAINER_ENDPOINTS": trainers.endpoints,
            "PADDLE_TRAINERS_NUM": str(trainers.size),
            "PADDLE_GLOO_HTTP_ENDPOINT": servers.spare,
            "PADDLE_GLOO_FS_PATH": f"/tmp/dlaunch-gloo-{run}",  # unused while gloo meets over HTTP
        }
        env |= dict(pair.split("=", 1) for pair in spec.env)  # what the command line has fixed
    return env
