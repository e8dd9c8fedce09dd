"""An `srun` that runs this same command once on each node."""

from __future__ import annotations

import os
import signal
import sys
from dataclasses import dataclass, field
from typing import NoReturn


@dataclass(frozen=True)
class SrunStep:
    words: tuple[str, ...]  # srun and its options
    env: dict[str, str] = field(repr=False)
    nproc_by_host: dict[str, int | None]
    sends_token: bool = False  # the default one, since the nodes need not share a home folder
    verbose: int = 0

    def execute(self) -> NoReturn:
        """Become that srun. Nothing is written before this, not even the token file."""
        from dlaunch.store.token import find_token

        token = {"DLAUNCH_TOKEN": find_token(None, create=True) or ""} if self.sends_token else {}
        if self.verbose:
            print(f"dlaunch: starting a step: {' '.join(self.words)}", file=sys.stderr, flush=True)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(self.words[0], [*self.words, sys.executable, *sys.orig_argv[1:]], self.env | token)
