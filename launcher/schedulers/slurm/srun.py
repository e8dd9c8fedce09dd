"""An `srun` that runs this same command once on each node."""

from __future__ import annotations

import json
import os
import signal
import sys
from dataclasses import field, replace
from typing import NoReturn

from dlaunch.collectives.environment import PREFIX
from dlaunch.launcher.config import rank_aliases
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.frozen import dataclass

OWN_STEP = PREFIX + "SLURM_STEP"  # with this prefix, no rank inherits it
ROLES = PREFIX + "ROLES"  # what the file of --roles said when that step was planned
_UNPACK = "import json, os, sys; words = json.loads(sys.argv[1]); os.execv(words[0], words)"


def with_task_ids(request: LaunchRequest) -> LaunchRequest:
    """Our ranks stand for srun's tasks. torchrun's do not: to its scripts, SLURM_PROCID is the node."""
    if request.was_once_per_node:
        return request
    return replace(request, rank_aliases=(*request.rank_aliases, rank_aliases.SRUN))


@dataclass(frozen=True)
class SrunStep:
    words: tuple[str, ...]  # srun and its options
    env: dict[str, str] = field(repr=False)
    nproc_by_host: dict[str, int | None]
    sends_token: bool = False  # the default one, since the nodes need not share a home folder
    verbose: int = 0

    def execute(self) -> NoReturn:
        """Run that srun, and end as it does. Nothing is written before this, not even the token file."""
        from dlaunch.store.token import find_token

        token = {"DLAUNCH_TOKEN": find_token(None, create=True) or ""} if self.sends_token else {}
        if self.verbose:
            print(f"dlaunch: starting a step: {' '.join(self.words)}", file=sys.stderr, flush=True)
        env = self.env | token | {OWN_STEP: "1"}
        command = [sys.executable, *sys.orig_argv[1:]]
        if ":" in command:  # srun would begin another component of a heterogeneous step there
            command = [sys.executable, "-c", _UNPACK, json.dumps(command)]
        if not os.isatty(0):
            from dlaunch.launcher.schedulers.slurm.srun_signals import run_shielded

            sys.exit(run_shielded([*self.words, *command], env))
        # At a terminal srun must be in the foreground, where the keys' signals reach it.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(self.words[0], [*self.words, *command], env)
