"""Snapshots for people. What came from a job is shown as text: never as markup or terminal escapes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from dlaunch.launcher import formatting
from dlaunch.launcher.control import summary
from dlaunch.launcher.control.snapshot import Snapshot
from dlaunch.launcher.failure.views import RankView

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_LINES_SHOWN, _NOTES_SHOWN, _OTHER_RUNS_SHOWN = 5, 5, 5
_UNLIMITED_WIDTH, _GAP, _STATE_WIDTH = 10_000, 2, 18
_SLOW, _SLOW_SHOWN = "bold yellow", 3
_STYLES = {"running": "green", "stopped": "red", "unresponsive": "red", "debugger": "yellow"}


def harmless(text: str) -> str:
    """It keeps the lines of the text."""
    return "\n".join(map(one_line, text.split("\n")))


def one_line(text: str) -> str:
    return formatting.CONTROLS.sub("?", _ESCAPES.sub("", text))


def block(text: str) -> str:
    """Only its first line begins at the margin, so that no line of it passes for another message."""
    return re.sub(r"\n(?=\S)", "\n  ", harmless(text))


def console(*, stderr: bool = False) -> Console:
    """A file or a pipe gets whole lines."""
    width = None if os.isatty(2 if stderr else 1) else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def headline(job: Snapshot) -> str:
    age = formatting.duration(job.age or 0)
    if job.state == "ended":
        how = "succeeded" if job.exit_code == 0 else f"ended with status {job.exit_code}"
        return how if job.age is None else f"{how} {age} ago"
    if job.state == "dead":
        return f"died without a verdict; last seen {age} ago"
    if job.state == "unknown":
        return f"was running {age} ago"
    return "is running" if job.attempt >= 0 else "is waiting to start"


def status(job: Snapshot, others: Sequence[Snapshot], width: int = _UNLIMITED_WIDTH) -> RenderableType:
    return Group(*_status(job, others, width))


def listing(jobs: Iterable[Snapshot]) -> Table:
    table = _table("JOB", "SCRIPT", "HOSTS", "STORE", "TIME", "STATE")
    for job in jobs:
        hosts = formatting.some(sorted({node.host for node in job.nodes}), limit=2)
        cells = (job.job_id, job.program, hosts, job.store, formatting.duration(job.elapsed or 0))
        table.add_row(*map(_text, (*cells, headline(job).removeprefix("is "))))
    return table


def silent_nodes(job: Snapshot) -> list[str]:
    if not job.silent:
        return []
    hosts = formatting.some([node.host or "the leading node" for node in job.silent])
    ranks = [rank for node in job.silent for rank in node.ranks]
    return [f"no answer from {hosts}" + (f" ({job.names.describe(*ranks)})" if ranks else "")]


def _status(job: Snapshot, others: Sequence[Snapshot], width: int) -> Iterator[RenderableType]:
    yield _text(f"job {job.job_id} {headline(job)}", "bold") + _text(f"  ({', '.join(summary.facts(job))})")
    if job.problem:
        yield _text(f"This is its record, since it cannot be asked: {job.problem}", "yellow")
    yield from _steps(job)
    if job.ranks or any(node.ranks for node in job.silent):
        yield _ranks(job, width)
    yield from (_text(line, "red") for line in silent_nodes(job))
    if job.state != "ended":
        yield from map(_text, activities(job))
    if not job.is_live:
        yield from _output(job)
    for age, text in job.notes[-(1 if job.is_live else _NOTES_SHOWN) :]:
        yield Text.assemble((f"\n{formatting.duration(age)} ago: ", "bold"), block(text))
    if job.verdict:
        yield Text(f"\n{block(job.verdict)}")
    if others:
        yield Text(f"\n{formatting.count(len(others), 'other run')} under this id (--json has each):", "bold")
        for other in others[:_OTHER_RUNS_SHOWN]:
            cause = other.verdict.partition("\n")[0]
            yield _text(f"  job {other.job_id} {headline(other)}" + (f": {cause}" if cause else ""))


def _ranks(job: Snapshot, width: int) -> Table:
    columns = _fitted(summary.rank_columns(job), width)
    styles = {rank.rank: _style(rank, job.is_live) for rank in job.ranks}
    slow, table = {each.rank for each in job.progress.slow}, _table(*columns)
    for number in columns["RANK"]:
        colours = dict.fromkeys(("STATE", "LAST STATE"), styles.get(number, "red"))
        colours |= dict.fromkeys(("RANK", "WAIT") if number in slow else (), _SLOW)
        table.add_row(
            *(_text(cells.get(number, ""), colours.get(name, "")) for name, cells in columns.items())
        )
    return table


def _fitted(columns: summary.Columns, width: int) -> summary.Columns:
    """In a narrow terminal, others make room for the columns of steps and GPUs."""
    if not {"STEP", "GPU", "GPU MEM"} & set(columns):
        return columns
    sizes = {name: max(map(cell_len, [name, *cells.values()])) + _GAP for name, cells in columns.items()}
    states = columns.get("STATE", {})
    if states:  # they change at each refresh, and columns should not come and go with them
        sizes["STATE"] = _STATE_WIDTH
    is_one_host = len(set(columns.get("HOST", {}).values())) == 1
    for name in ("PROGRESS", "PID", *["HOST"] * is_one_host, "CPU", "STEP"):
        if sum(sizes.values()) > width:
            sizes.pop(name, None)
    room = _STATE_WIDTH + max(width - sum(sizes.values()), 0)
    cut = {rank: text if len(text) <= room else f"{text[: room - 3]}..." for rank, text in states.items()}
    return {name: cut if name == "STATE" else columns[name] for name in sizes}


def _style(rank: RankView, is_live: bool) -> str:
    return "red" if rank.failed_status else _STYLES.get(rank.state, "") if is_live else ""


def _steps(job: Snapshot) -> Iterator[Text]:
    """Above the ranks, of which a terminal may show only the first."""
    if figures := summary.step_figures(job):
        yield _text(", ".join(figure.phrase for figure in figures))
    slow = job.progress.slow
    yield from (_text(f"slow: {summary.slow_rank(each)}", _SLOW) for each in slow[:_SLOW_SHOWN])
    if rest := slow[_SLOW_SHOWN:]:
        yield _text(f"slow: also {job.names.describe(*(each.rank for each in rest))}", _SLOW)
    if job.progress.is_host_time and job.progress.source:
        yield _text(summary.HOST_TIME, "dim")


def activities(job: Snapshot) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for node in job.nodes:
        if node.activity != "running":
            hosts.setdefault(node.activity, []).append(node.host)
    return [f"{formatting.some(sorted(names), limit=4)}: {activity}" for activity, names in hosts.items()]


def _output(job: Snapshot) -> Iterator[Text]:
    if shown := summary.ranks_with_output(job):
        rest = len(job.output) - len(shown)
        yield Text(f"\nlast output{f' (--json has {rest} more)' if rest else ''}:", "bold")
    for rank in shown:
        yield from (
            _text(f"  [{job.names.label(rank)}] {line.rstrip()}") for line in job.output[rank][-_LINES_SHOWN:]
        )


def _table(*names: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in names:
        is_number = name in (*summary.NUMBERS, "TIME")
        table.add_column(name, justify="right" if is_number else "left", overflow="fold")
    return table


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((one_line(text), style))
