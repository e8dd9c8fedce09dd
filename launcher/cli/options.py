"""The command-line options of a launch. `dlaunch --help` imports this, so it imports only click."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import click

HELP = ["-h", "--help"]
# The sections of a launch's help, by their first options.
HEADINGS = {
    "hosts": "Several nodes",
    "max_restarts": "Failures and recovery",
    "detach": "Output and debugging",
    "dry_run": "Options",
}

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_LONGEST = 366 * 86400.0


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value read by a function that raises ValueError with what it expects."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as expected:
            self.fail(f"{value!r}: expected {expected}", param, ctx)


def parse_duration(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(ms|[smhd]?)", text.lower())
    if not match or (seconds := float(match[1]) * _UNITS[match[2]]) > _LONGEST:
        raise ValueError("a duration such as 90, 90s, 5m or 2h, of at most a year")
    return seconds


def _parse_positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError("a duration above zero")
    return seconds


def _parse_nproc(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a number of ranks from 1 up, or auto")
    return int(text)


def parse_nnodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise ValueError("a number of nodes from 1 up, or MIN:MAX with MIN not above MAX")
    return int(match[1]), int(match[2] or match[1])


def _parse_job_id(text: str) -> str:
    if not re.fullmatch(r"[\w@+=:][\w.@+=:-]{0,127}", text, re.ASCII):
        raise ValueError("up to 128 letters, digits and _ . - + = : @, not starting with . or -")
    return text


def _parse_metrics(text: str) -> tuple[str, int]:
    from dlaunch.store.address import split_host_port
    from dlaunch.store.errors import StoreError
    from dlaunch.store.net import LOOPBACK

    try:
        if ":" not in text:
            return split_host_port(f"{LOOPBACK}:{text}")
        return split_host_port(f"[::]{text}" if text.startswith(":") else text)
    except StoreError:
        raise ValueError("a port up to 65535, or HOST:PORT as in 0.0.0.0:9400 and [::1]:9400") from None


def _parse_verbosity(text: str) -> int:
    return int(text if text.isdecimal() else click.BOOL.convert(text or "0", None, None))


DURATION = Parsed("duration", parse_duration)
POSITIVE_DURATION = Parsed("duration", _parse_positive_duration)


def option(*names: str, **settings: Any) -> click.Option:
    """An option that can also be set by its DLAUNCH_ variable."""
    long_name = next(name for name in names if name.startswith("--"))
    return click.Option(names, envvar="DLAUNCH_" + long_name[2:].upper().replace("-", "_"), **settings)


def duration(name: str, default: str | None, text: str, kind: Parsed = POSITIVE_DURATION) -> click.Option:
    return option(name, type=kind, metavar="T", default=default, show_default=True, help=text)


def store_options() -> list[click.Parameter]:
    return [
        option(
            "--store",
            metavar="URL",
            help="Where nodes meet: tcp://HOST:PORT, served by the node that is HOST; redis://HOST:PORT; "
            "or redis+sentinel://HOST:PORT,.../NAME.",
        ),
        option("--token-file", metavar="FILE", help="The TCP store's secret; or set DLAUNCH_TOKEN."),
        option("--no-auth", is_flag=True, help="Let anyone who reaches the TCP store use it."),
    ]


def cluster_options() -> list[click.Parameter]:
    return [
        option("--hosts", metavar="A,B:4", help="Start a node on each of these over ssh; :4 is its --nproc."),
        option("--hostfile", metavar="FILE", help="The same, from a file with lines such as: A slots=4"),
        option(
            "--nnodes",
            type=Parsed("nnodes", parse_nnodes),
            metavar="N|MIN:MAX",
            help="Nodes in the job.  [default: 1]",
        ),
        option(
            "--node-rank",
            type=click.IntRange(min=0),
            metavar="N",
            help="This node's place.  [default: assigned]",
        ),
        option(
            "--job-id", type=Parsed("id", _parse_job_id), metavar="ID", help="Tells jobs on one store apart."
        ),
        *store_options(),
    ]


def run_options() -> list[click.Parameter]:
    return [
        option(
            "--nproc",
            type=Parsed("nproc", _parse_nproc),
            metavar="N|auto",
            help="Ranks on this node; auto is one for each visible accelerator, else 1.  [default: auto]",
        ),
        option(
            "--device",
            type=click.Choice(["auto", "cpu", "gpu", "xpu"]),
            metavar="auto|cpu|gpu|xpu",
            default="auto",
            show_default=True,
            help="What the ranks run on; auto is the accelerator if there is one for each rank.",
        ),
        option(
            "--bind",
            type=click.Choice(["none", "numa", "cores"]),
            metavar="none|numa|cores",
            default="none",
            show_default=True,
            help="Keep each rank on its accelerator's NUMA node, or on cores of its own there.",
        ),
        option("-m", "--module", is_flag=True, help="Run a module, as python -m does."),
        option("--no-python", is_flag=True, help="Run a program."),
        option(
            "--pass-local-rank", is_flag=True, help="Give the script --local-rank=N as its first argument."
        ),
        option("--python", metavar="PATH", help="The ranks' interpreter.  [default: dlaunch's own]"),
        option("--env", metavar="K=V", multiple=True, help="Set a variable in the ranks; may be repeated."),
        option(
            "--preload",
            metavar="auto|none|MODULES",
            default="auto",
            show_default=True,
            help="Import once, then fork the ranks.",
        ),
        option("--roles", "roles_file", metavar="FILE", help="Run several commands, as this TOML file says."),
        *cluster_options(),
        option("--sync", is_flag=True, help="Run on --hosts from a snapshot of this folder, sent to each."),
        duration("--join-timeout", "10m", "Wait this long for nodes."),
        duration("--last-call", "5s", "With MIN nodes present, wait this long for more.", DURATION),
        duration("--node-timeout", "15s", "Silence after which a node is lost."),
        option(
            "--max-restarts",
            type=click.IntRange(min=0),
            metavar="N",
            default=0,
            help="Restarts for the whole job.  [default: 0]",
        ),
        option("--state-dir", metavar="DIR", help="Also keep dlaunch.State here, and resume from it."),
        duration("--state-every", None, "Write to --state-dir this often.  [default: 10m]"),
        option("--preflight", is_flag=True, help="Check each node before each attempt; leave bad ones out."),
        duration("--grace", "25s", "From TERM to KILL when the job is told to stop.", DURATION),
        duration("--stall-warn", "5m", "Report when no collective has advanced for this long."),
        duration("--stall-timeout", None, "End the attempt when none has for this long.  [default: off]"),
        duration("--step-timeout", None, "End the attempt this long after its last step.  [default: off]"),
        option(
            "--check-collectives",
            is_flag=True,
            help="Compare each of dlaunch's and torch's collectives between ranks.",
        ),
        option(
            "--detach", is_flag=True, help="Print the job's id once it has started, and leave it running."
        ),
        option(
            "--post-mortem", is_flag=True, help="Give the rank that fails the job a prompt where it raised."
        ),
        duration("--debug-timeout", "10m", "Wait this long for a user at a debugger's prompt."),
        option("--no-prefix", is_flag=True, help="Do not put the rank in front of its lines."),
        option("--log-dir", metavar="DIR", help="Also keep a file for each rank and attempt."),
        option(
            "--metrics",
            type=Parsed("address", _parse_metrics),
            metavar="[HOST:]PORT",
            help="Serve Prometheus metrics on each node; without HOST, on loopback.",
        ),
        option("--report", metavar="FILE", help="Write how the job ended, as JSON."),
        option(
            "--dry-run", is_flag=True, help="Print each rank's command, device and variables; start nothing."
        ),
        option(
            "-v",
            "--verbose",
            count=True,
            type=Parsed("level", _parse_verbosity),
            help="Say more of what dlaunch decides.",
        ),
        click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]..."),
    ]
