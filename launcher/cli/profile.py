"""`dlaunch profile`."""

from __future__ import annotations

import os
import signal

import click

from dlaunch.launcher import formatting
from dlaunch.launcher.cli import job_commands, options
from dlaunch.launcher.control import display, flame_graph, profile, speedscope
from dlaunch.launcher.control.lookup import ControlError, JobSelector, NoSuchJob, find
from dlaunch.launcher.control.page import document
from dlaunch.launcher.control.selection import Selection
from dlaunch.launcher.errors import RequestError

_FORMATS = {".svg": flame_graph.render, ".json": speedscope.render}
_SHORTEST, _LONGEST = 0.1, 3600.0


def command() -> click.Command:
    return job_commands.job_command(
        "profile",
        _profile,
        "Sample the Python stacks of a running job's ranks and their workers, and write where the time goes.",
        options.option(
            "--ranks",
            type=options.Parsed("ranks", _parse_ranks),
            metavar="0,2-3",
            help="Which; with roles, as in trainer:0,rollout.  [default: all]",
        ),
        options.duration("--seconds", "10", "For how long.", options.Parsed("duration", _parse_seconds)),
        options.option(
            "--output",
            "-o",
            metavar="FILE",
            help="A flame graph (.svg) or a speedscope file (.json).  [default: profile-JOB_ID.svg]",
        ),
    )


def _parse_ranks(text: str) -> Selection:
    selection = Selection.parse(text)
    named = {
        (role, rank)
        for role, ranks in selection.parts
        for rank in (ranks or range(0))[: profile.MOST_RANKS + 1]
    }
    if len(named) > profile.MOST_RANKS:
        raise ValueError(f"at most {profile.MOST_RANKS} ranks")
    return selection


def _parse_seconds(text: str) -> float:
    if not _SHORTEST <= (seconds := options.parse_duration(text)) <= _LONGEST:
        raise ValueError("a duration from 0.1s to 1h")
    return seconds


def _profile(selector: JobSelector, *, ranks: Selection | None, seconds: float, output: str | None) -> None:
    output = None if output is None else os.path.expanduser(output)
    if not (render := _FORMATS.get(".svg" if output is None else os.path.splitext(output)[1].lower())):
        raise RequestError(
            f"--output {output}: end its name in .svg for a flame graph, or .json for speedscope"
        )
    document.require_writable(output or "profile-JOB_ID.svg", "--output")
    found = find(selector)
    recording, was_interrupted = profile.Recording(found.job_id), False
    try:
        profile.record(found, recording, ranks, seconds, job_commands.say)
    except KeyboardInterrupt:
        recording.cut_short, was_interrupted = "interrupted", True
    for caveat, about in recording.caveats.items():
        job_commands.say(f"{recording.names.describe(*about)}: {caveat}")
    if recording.processes:
        if recording.cut_short:
            job_commands.say(f"{recording.cut_short} after {formatting.duration(recording.seconds)}")
        path = output or f"profile-{recording.job_id}.svg"
        document.write(render(recording), path, "--output")
        click.echo(display.one_line(f"wrote {path}: {recording.title}"))
    elif was_interrupted:
        job_commands.say("interrupted before the first samples; nothing is written")
    elif recording.cut_short:
        raise NoSuchJob(f"{recording.cut_short} before the first samples; nothing is written")
    else:
        raise ControlError(f"job {recording.job_id} gave no samples; nothing is written")
    if was_interrupted:
        raise SystemExit(128 + signal.SIGINT)
