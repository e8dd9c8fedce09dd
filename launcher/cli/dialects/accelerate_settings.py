"""Asks the ranks' own Accelerate what its flags and its configuration file come to."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import field

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.agent.processes.guardian_process import BOOT
from dlaunch.launcher.config.configure import parse_env
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class Settings:
    """The answer of `child/accelerate_launch.py`. Settings go by the names of their flags."""

    launcher: str = ""  # the one of Accelerate's that would start the job
    variables: dict[str, str] = field(default_factory=dict)
    num_processes: int = 1
    config_file: str = ""
    configured: dict[str, str] = field(default_factory=dict)  # what that file says beyond the defaults
    lost: list[str] = field(default_factory=list)  # those of them that Accelerate overrules
    read: list[str] = field(default_factory=list)  # the settings that go into the variables
    error: str = ""
    is_missing: bool = False


def ask(request: LaunchRequest, flags: list[str]) -> Settings:
    python = request.python or sys.executable
    try:
        done = subprocess.run(
            [python, BOOT, "accelerate_launch"],
            input=json.dumps(flags).encode(),
            capture_output=True,
            env={**os.environ, **parse_env(request.env)},
            timeout=request.join_timeout,
        )
    except OSError as error:
        raise RequestError(f"cannot start {python}, the ranks' interpreter: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        waited = formatting.duration(request.join_timeout)
        raise RequestError(f"Accelerate has not read its flags within --join-timeout {waited}") from None
    try:
        settings = codec.loads(Settings, done.stdout.splitlines()[-1])
    except (ValueError, IndexError):
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise RequestError(
            f"{python} ended with {done.returncode} while loading Accelerate\n{said}"
        ) from None
    if settings.is_missing:
        raise RequestError(
            f"the flags of accelerate launch need Accelerate, which {python} lacks; "
            "install it, or name the ranks' interpreter with --python"
        )
    if settings.error:
        what = f"these flags or {settings.config_file}" if settings.config_file else "these flags"
        raise RequestError(f"Accelerate cannot use {what}: {settings.error}")
    return settings
