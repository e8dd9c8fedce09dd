"""What the command asks of each prober, and the examination of a host that follows from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from dlaunch.launcher.config import devices, rank_env
from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.health.findings import Check
from dlaunch.launcher.health.host import Setting

HOST_SECONDS = 30.0


@dataclass(frozen=True)
class Brief:
    device: str
    time_limit: float
    patience: float  # silence after which a prober counts as frozen
    own_store: bool  # a job with these options would start a store of its own
    one_audience: bool  # all probers' output reaches the same command

    def setting(self, host: str, nproc: int | None, env: Mapping[str, str]) -> tuple[Setting, list[Check]]:
        """What a job would use here. Where it would be refused, that is a finding and the CPU stands in."""
        env = {name: value for name, value in env.items() if not rank_env.is_identity(name)}
        setting = Setting(nproc or 1, environment=env, time_limit=min(HOST_SECONDS, self.time_limit))
        try:
            placement = devices.place(nproc, self.device, env)
        except UsageError as error:
            detail, _, fix = str(error).rpartition("; ")
            return setting, [Check("placement", host, "fail", detail, f"{fix[:1].upper()}{fix[1:]}.")]
        return dataclasses.replace(setting, nproc=placement.nproc, device=placement.device), []
