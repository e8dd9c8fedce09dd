"""What the command asks of each prober, and what they report back."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import field

from dlaunch.launcher.config import devices, rank_env
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.findings import Check, CheckProgress, Findings
from dlaunch.launcher.health.host import Setting

HOST_SECONDS = 30.0


@dataclass(frozen=True)
class CheckConfig:
    nproc: int | None  # of the job that the user has in mind, like the next two
    device: str
    python: str
    time_limit: float
    patience: float  # silence after which a prober counts as frozen
    own_store: bool  # a job with these options would start a store of its own
    one_reader: bool  # all probers' reports reach the same command

    def setting(self, host: str, env: Mapping[str, str]) -> tuple[Setting, list[Check]]:
        """What a job would use here. Where it would be refused, that is a finding and the CPU stands in."""
        env = {name: value for name, value in env.items() if not rank_env.is_identity(name)}
        limit = min(HOST_SECONDS, self.time_limit)
        setting = Setting(self.nproc or 1, environment=env, time_limit=limit, python=self.python)
        try:
            placement = devices.place(self.nproc, self.device, env)
        except RequestError as error:
            detail, _, fix = str(error).rpartition("; ")
            return setting, [Check("placement", host, "fail", detail, f"{fix[:1].upper()}{fix[1:]}.")]
        setting = dataclasses.replace(setting, nproc=placement.nproc, device=placement.device)
        if (reason := placement.reason) is None:
            return setting, []
        fix = f"{reason.fix[:1].upper()}{reason.fix[1:]}, or use --device cpu."
        return setting, [Check("placement", host, "warn", f"a job would run on the CPU: {reason.cause}", fix)]


@dataclass(frozen=True)
class ProberReport:
    attempt: int
    progress: CheckProgress
    findings: Findings | None = None  # in the last
    claimed_ranks: list[int | None] = field(default_factory=list)  # of every node that has taken part
