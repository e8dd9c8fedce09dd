"""`dlaunch status --html`: a running or ended job, with its history."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.control import display, summary
from dlaunch.launcher.control.page import charts, document
from dlaunch.launcher.control.page.document import escaped, preformatted, prose
from dlaunch.launcher.control.page.timeline import Timeline
from dlaunch.launcher.control.snapshot import Snapshot
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.steps.figures import AttemptSummary

_ALL_RANKS_LISTED, _RANKS_LISTED, _SLOW_SHOWN = 32, 16, 8
_SIGNALS_OF_A_STOP = (-signal.SIGTERM, -signal.SIGINT)
_SEVERITY = ("fail", "warn", "skip", "ok").index
_HEADINGS = {"PID": "PID", "CPU": "CPU", "GPU": "GPU", "GPU MEM": "GPU memory", "WAIT": "Waiting"}


def as_html(job: Snapshot) -> str:
    style = document.stylesheet(__package__, "job_page.css")
    return document.as_html(f"{_verdict(job)[1]}: dlaunch job {job.job_id}", style, _body(job))


def _body(job: Snapshot) -> Iterator[str]:
    timeline, slow = Timeline.of(job.histories), [each.rank for each in job.progress.slow]
    yield from _header(job)
    if job.verdict:
        yield _section("Verdict", "", preformatted(job.verdict))
    if chart := charts.step_times(timeline):
        restarts = " A dashed line is the end of an attempt." if len(timeline.attempts) > 1 else ""
        yield _section("Step time", f"Since the job's start.{restarts}", chart)
    elif not job.progress.source:
        yield _section("Step time", "No steps have been counted in this job.")
    if heat_map := charts.heat_map(timeline, slow, job.names):
        about = (
            "Each rank's share of time spent waiting for others. A slow rank is the one that does not wait."
        )
        yield _section("Waiting", f"{about} {summary.HOST_TIME * job.progress.is_host_time}", heat_map)
    elif job.progress.source:
        yield _section("Waiting", "No waiting for other ranks has been measured in this job.")
    if timeline.attempts:
        yield _section("Attempts", "", _attempts(job, timeline))
    if job.notes:
        notes = (_details(f"{formatting.duration(age)} ago: {text}") for age, text in reversed(job.notes))
        yield _section("Reports", "", *notes)
    if columns := summary.rank_columns(job):
        if "STEP" in columns:
            columns.pop("PROGRESS", None)
        yield _ranks(job, columns, slow)
    if shown := summary.ranks_with_output(job):
        failed = [rank.rank for rank in job.ranks if rank.failed_status > 0 and rank.rank in shown]
        first = (failed or shown)[0]
        lines = (
            _details("\n".join([job.names.describe(n), *job.output[n]]), is_open=n == first) for n in shown
        )
        rest = len(job.output) - len(shown)
        yield _section("Last output", f"`dlaunch status --json` has {rest} more." if rest else "", *lines)


def _verdict(job: Snapshot) -> tuple[str, str]:
    if job.state == "running":
        is_troubled = job.silent or job.progress.slow or any(_state(r, False)[0] == "fail" for r in job.ranks)
        return "warn" if is_troubled else "ok", "Running" if job.attempt >= 0 else "Waiting to start"
    if job.state != "ended":
        return ("fail", "Died") if job.state == "dead" else ("warn", "Not answering")
    if job.verdict.startswith(f"job {job.job_id} was stopped"):
        return "skip", "Stopped"
    return ("fail", "Failed") if job.exit_code else ("ok", "Succeeded")


def _header(job: Snapshot) -> Iterator[str]:
    tone, verdict = _verdict(job)
    yield f'<header class="{tone}">{document.dateline("dlaunch status")}<h1>{verdict}</h1>'
    yield f"<p>{escaped(f'Job {job.job_id} {display.headline(job)}')}</p>"
    hosts = {rank.host for rank in job.ranks}
    size = f"{formatting.count(len(job.ranks), 'rank')} on {formatting.count(len(hosts), 'host')}"
    facts = [size] * bool(job.ranks and not job.silent) + summary.facts(job)
    yield f'<p class="quiet">{" &middot; ".join(map(escaped, facts))}</p>'
    slow = job.progress.slow
    remarks = [("warn", "Slow", summary.slow_rank(each)) for each in slow[:_SLOW_SHOWN]]
    if rest := slow[_SLOW_SHOWN:]:
        remarks.append(("warn", "Slow", f"also {job.names.describe(*(each.rank for each in rest))}"))
    remarks += [("fail", "Silent", line) for line in display.silent_nodes(job)]
    remarks += [("warn", "From its record", f"It cannot be asked: {job.problem}")] if job.problem else []
    remarks += [("skip", "Nodes", line) for line in display.activities(job) if job.state != "ended"]
    yield from (
        f'<p class="culprit {tone}"><b>{kind}</b> {escaped(text)}</p>' for tone, kind, text in remarks
    )
    if figures := summary.step_figures(job):
        items = (f"<div><dt>{each.name}</dt><dd>{each.value}</dd></div>" for each in figures)
        yield f"<dl>{''.join(items)}</dl>"
    yield "</header>"


def _attempts(job: Snapshot, timeline: Timeline) -> str:
    counts = any(each.last_step for each in timeline.attempts)
    rows = []
    for each in timeline.attempts:
        tone, ending = _ending(job, each)
        lasted = formatting.duration(each.until - each.began)
        cells = [f'<span class="badge">{each.attempt + 1}</span>', formatting.duration(each.began), lasted]
        cells += [f"{each.first_step:,} to {each.last_step:,}"] if counts else []
        cause = f'<td class="cause"><b>{escaped(ending)}</b> {escaped(each.cause)}</td>'
        rows.append(f'<tr class="{tone}">{"".join(f"<td>{cell}</td>" for cell in cells)}{cause}</tr>')
    return _table("attempts", ["Attempt", "Began", "Lasted", *["Steps"] * counts, "End"], rows)


def _ending(job: Snapshot, attempt: AttemptSummary) -> tuple[str, str]:
    if attempt.kind:
        return "skip" if charts.is_planned(attempt.kind) else "fail", attempt.kind
    if attempt.attempt < job.attempt:
        return "skip", "restart"
    tone, verdict = _verdict(job)
    return "ok" if job.state == "running" else tone, verdict.lower()


def _ranks(job: Snapshot, columns: summary.Columns, slow: Collection[int]) -> str:
    views = {rank.rank: rank for rank in job.ranks}
    states = {number: _state(views.get(number), number in slow) for number in columns["RANK"]}
    listed, about, is_large = list(states), "", len(states) > _ALL_RANKS_LISTED
    if is_large:
        listed.sort(key=lambda number: (_SEVERITY(states[number][0]), _waiting(views.get(number))))
        listed = listed[:_RANKS_LISTED]
        about = f"A square for each. The table has the {len(listed)} that stand out most; `--json` has all."
    rows = []
    for number in listed:
        cells = (
            f'<td class="{_column_class(name)}">{escaped(column.get(number, ""))}</td>'
            for name, column in columns.items()
        )
        rows.append(f'<tr class="{states[number][0]}">{"".join(cells)}</tr>')
    return _section("Ranks", about, _squares(job, states, columns), _table("ranks", list(columns), rows))


def _squares(job: Snapshot, states: dict[int, tuple[str, str]], columns: summary.Columns) -> str:
    squares, hosts = [], columns.get("HOST", {})
    for number, (tone, word) in states.items():
        tip = escaped(f"{job.names.describe(number)} on {hosts.get(number, '')}: {word}")
        squares.append(f'<i class="{tone}" title="{tip}"></i>')
    tally = Counter(states.values())
    keys = [f'<i class="{tone}"></i> {number:,} {escaped(word)}' for (tone, word), number in tally.items()]
    kind = "squares many" if len(states) > _ALL_RANKS_LISTED else "squares"
    grid = f'<div role="img" aria-label="Map of ranks" class="{kind}">{"".join(squares)}</div>'
    return grid + document.legend(keys)


def _state(rank: RankView | None, is_slow: bool) -> tuple[str, str]:
    """Its tone, and one of a few words."""
    if rank is None:
        return "fail", "no answer"
    if rank.failed_status and rank.status not in _SIGNALS_OF_A_STOP:
        return "fail", summary.state_of(rank)
    if rank.state in ("stopped", "unresponsive"):
        return "fail", rank.state
    if is_slow or rank.state == "debugger":
        return "warn", "slow" if is_slow else "in a debugger"
    if rank.failed_status or rank.state == "starting":
        return "skip", summary.state_of(rank)
    return "ok", summary.state_of(rank) if rank.state == "exited" else "running"


def _waiting(rank: RankView | None) -> float:
    """Without a share, it is 1 for a rank that is waiting now."""
    if rank and rank.pace and rank.pace.waiting is not None:
        return rank.pace.waiting
    return float(rank is not None and rank.state == "waiting")


def _column_class(name: str) -> str:
    return "number" if name in summary.NUMBERS else "state" if name.endswith("STATE") else ""


def _table(kind: str, names: Sequence[str], rows: Iterable[str]) -> str:
    heads = (
        f'<th class="{_column_class(name)}">{_HEADINGS.get(name, name.capitalize())}</th>' for name in names
    )
    return f'<div class="wide"><table class="{kind}"><tr>{"".join(heads)}</tr>{"".join(rows)}</table></div>'


def _details(text: str, *, is_open: bool = False) -> str:
    """Its first line opens the others."""
    first, _, rest = text.partition("\n")
    if not rest:
        return f"<p>{escaped(first)}</p>"
    return f"<details{' open' * is_open}><summary>{escaped(first)}</summary>{preformatted(rest)}</details>"


def _section(title: str, about: str, *parts: str) -> str:
    about = about and f'<p class="quiet">{prose(about)}</p>'
    return f"<section><h2>{title}</h2>{about}{''.join(parts)}</section>"
