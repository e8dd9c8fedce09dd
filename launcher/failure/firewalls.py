"""What to say of a port that one node listens on and another cannot reach. No I/O."""

from __future__ import annotations

import re

from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.frozen import dataclass

_NO_CONNECTION = re.compile("unreachable|connection refused|no route to host|timed out", re.IGNORECASE)


@dataclass(frozen=True)
class BlockedPort:
    source: str  # host
    target: str
    address: str
    port: int
    symptom: str
    use: str
    free_ports: str  # the target's range, if the port is a new one in each attempt

    @property
    def fact(self) -> str:
        return (
            f"a firewall blocks TCP port {self.port} from {self.source} to {self.target} ({self.address}): "
            f"{self.symptom}, though {self.target} listens there"
        )

    @property
    def advice(self) -> str:
        ports = f"ports {self.free_ports}" if self.free_ports else f"port {self.port}"
        return (
            f"{self.use}\nOpen TCP {ports} of {self.target} to {self.source}, or all ports between the nodes."
        )

    def warning(self) -> str:
        return f"warning: {self.fact}.\n{self.advice}"

    def as_cause(self, *, retry: bool) -> Failure:
        return Failure("startup", self.fact, EXIT_LAUNCHER, self.source, hint=self.advice, retry=retry)

    def as_evidence(self) -> Failure:
        """For the verdict, should ranks fail to reach each other."""
        hint = f"The likely cause: {self.fact}.\n{self.advice}"
        return Failure("startup", self.fact, EXIT_LAUNCHER, self.source, hint=hint, blame="blocked")


def may_explain(cause: Failure) -> bool:
    """A library that cannot connect may abort, which looks like a failure of the rank's own."""
    words = f"{cause.message}\n{cause.detail}"
    return cause.blame != "cause" or cause.kind == "stall" or bool(_NO_CONNECTION.search(words))


def use_of(port: int, master_port: int, coordinator_port: int, *, is_free: bool) -> str:
    if port == master_port:
        return "That is MASTER_PORT, where the ranks meet."
    if port == coordinator_port:
        return "That is where Paddle's and JAX's ranks meet (PADDLE_MASTER, JAX_COORDINATOR_ADDRESS)."
    if not is_free:
        return "A rank is trying to connect to it."
    return "gloo, MPI, NCCL, Paddle and commit copies connect to such ports, which are new in each attempt."
