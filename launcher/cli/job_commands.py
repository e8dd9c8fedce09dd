"""`dlaunch status`, `list`, `logs`, `stacks`, `debug`, `restart` and `stop`."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
from click.core import ParameterSource
from rich.live import Live

from dlaunch.launcher import formatting, launch
from dlaunch.launcher.cli import options, redact
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import JobUnreachable
from dlaunch.launcher.control.lookup import (
    EXIT_NO_JOB,
    ControlError,
    FoundJob,
    JobSelector,
    NoSingleJob,
    NoSuchJob,
    find,
    find_or_latest,
)
from dlaunch.launcher.control.page import document
from dlaunch.launcher.control.snapshot import Snapshot
from dlaunch.launcher.control.stop import restart, stop
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.failure.stalls import grouped_stacks
from dlaunch.store.errors import DlaunchError

_WHICH_JOB = """Without JOB_ID this is your one running job. Under Slurm, JOB_ID may be Slurm's.
For a job that has no record in your home folder, add --store."""
_REFRESH = 1.0
_NODES_PER_SECOND = 100  # a large job is asked less often


def status_command() -> click.Command:
    return job_command(
        "status",
        _status,
        "Show a job's ranks. If it has ended or cannot be reached, show its record.",
        click.Option(["--watch"], is_flag=True, help="Keep showing it until it ends."),
        click.Option(
            ["--json", "as_json"], is_flag=True, help="Print JSON; with --watch, one document a line."
        ),
        options.option("--html", metavar="FILE", help="Also write it as one web page, with its history."),
    )


def list_command() -> click.Command:
    about = "List the jobs that have a record in your home folder, the newest first."
    as_json = options.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return click.Command("list", None, _list, [as_json], about)


def logs_command() -> click.Command:
    return job_command(
        "logs",
        _logs,
        "Print a job's output, from all its nodes. With no job running, print the latest's.",
        options.option("--follow", "-f", is_flag=True, help="Keep printing it until the job has ended."),
        options.option(
            "--rank",
            type=options.Parsed("rank", _parse_rank),
            metavar="R",
            help="Only this rank's. With roles: ROLE:R, or ROLE for all of its ranks.",
        ),
    )


def stacks_command() -> click.Command:
    return job_command(
        "stacks", _stacks, "Print every rank's and worker's Python stack, the equal ones once."
    )


def debug_command() -> click.Command:
    return job_command(
        "debug",
        _debug,
        "Attach to the ranks that wait at a debugger's prompt, one after another.",
        options.option(
            "--rank",
            type=options.Parsed("rank", _parse_rank),
            metavar="R",
            help="Only to this one. With roles: ROLE:R, or ROLE for any of its ranks.",
        ),
    )


def stop_command() -> click.Command:
    about = "End a job as TERM would, giving its ranks their --grace, and wait until it has ended."
    return job_command("stop", _stop, about)


def restart_command() -> click.Command:
    about = "Begin a new attempt after the next commit, with the code as it is now. It spends no restart."
    return job_command(
        "restart", lambda selector: click.echo(display.block(restart(find(selector), say))), about
    )


def _status(selector: JobSelector, *, watch: bool, as_json: bool, html: str | None) -> None:
    try:
        found = find(selector) if html is None else _find_for_page(selector, html)
    except NoSingleJob as error:
        jobs = [snapshot.of_record(run, error.now) for run in error.runs]
        if as_json:
            click.echo(json.dumps(snapshot.as_json(None, jobs), indent=None if watch else 2))
        if error.running or html is not None:
            raise
        if not as_json:
            click.echo(display.block(f"{error}{'; the most recent:' if jobs else ''}"))
            if jobs:
                display.console().print(display.listing(jobs))
        return
    others = [snapshot.of_record(run, found.now) for run in found.others]
    snapshots: Iterable[Snapshot] = _follow(found) if watch else [snapshot.take(found)]
    if html is not None:
        snapshots = _writing_pages(snapshots, html)
    if as_json:
        for job in snapshots:
            click.echo(json.dumps(snapshot.as_json(job, others), indent=None if watch else 2))
    else:
        _show(snapshots, others, in_place=watch)


def _find_for_page(selector: JobSelector, path: str) -> FoundJob:
    """A page shows one job: with none running, the latest."""
    document.require_writable(path)
    return find_or_latest(selector)


def _writing_pages(snapshots: Iterable[Snapshot], path: str) -> Iterator[Snapshot]:
    from dlaunch.launcher.control.page import job_page

    for job in snapshots:
        document.write(job_page.as_html(job), path)
        yield job


def _follow(found: FoundJob) -> Iterator[Snapshot]:
    while True:
        yield (job := snapshot.take(found))
        if job.is_over:
            return
        time.sleep(max(_REFRESH, len(job.nodes) / _NODES_PER_SECOND))
        found = found.reread()


def _show(snapshots: Iterable[Snapshot], others: Sequence[Snapshot], *, in_place: bool) -> None:
    console = display.console()
    if in_place and console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for job in snapshots:
                live.update(display.status(job, others, console.width), refresh=True)
        return
    for number, job in enumerate(snapshots):
        console.line(1 if number else 0)
        console.print(display.status(job, others, console.width))


def _list(*, as_json: bool) -> None:
    from dlaunch.launcher.control import history

    _tolerate_any_text()
    runs = history.recent_runs()
    if as_json:
        click.echo(json.dumps(history.as_json(runs), indent=2))
    elif runs:
        console = display.console()
        with console.capture() as table:
            console.print(history.table(runs, one_line_each=not os.isatty(1)))
        click.echo("\n".join(map(str.rstrip, table.get().splitlines())))  # or each is as long as the longest
    else:
        click.echo("no job of yours has a record")


def _logs(selector: JobSelector, *, follow: bool, rank: str | None) -> None:
    from dlaunch.launcher.control.logs.show import show

    launch.fill_standard_descriptors()
    found = find_or_latest(selector)
    if found.run and found.others:
        say(f"this is the run {found.run.name}; `dlaunch list` names the others under that id")
    with contextlib.suppress(BrokenPipeError):  # as after `| head`
        show(found, follow=follow, rank=rank or "")


def _parse_rank(text: str) -> str:
    role, colon, rank = text.rpartition(":")
    if rank.isdecimal():
        return f"{role}{colon}{int(rank)}"
    if colon or not re.match(r"[^\W\d]", text):
        raise ValueError("one rank, as in 3 or rollout:1, or a role")
    return text


def _stacks(selector: JobSelector) -> None:
    job = snapshot.take(find(selector), "stacks")
    if job.is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")
    if not job.is_live:
        raise JobUnreachable(f"cannot ask job {job.job_id}: {job.problem or 'it has no store yet'}")
    refusing = [node for node in job.nodes if node.refusal]
    if refusing and len(refusing) == len(job.nodes):
        raise ControlError(f"job {job.job_id} shows no stacks: {refusing[0].refusal}")
    withheld = {rank.rank for node in refusing for rank in node.ranks}
    lines = grouped_stacks([rank for rank in job.ranks if rank.rank not in withheld])
    if not lines:
        activities = formatting.some(sorted({node.activity for node in job.nodes}), limit=2)
        lines = [f"job {job.job_id} has no ranks now: {activities}"]
    if refusing:
        hosts = formatting.some(sorted({node.host for node in refusing}))
        lines.append(f"the job shows no stacks of {hosts}: {refusing[0].refusal}")
    click.echo("\n".join(map(display.one_line, [*lines, *display.silent_nodes(job)])))


def _debug(selector: JobSelector, *, rank: str | None) -> None:
    from dlaunch.launcher.control.debug import debug

    launch.fill_standard_descriptors()
    debug(find(selector), rank or "", say)


def _stop(selector: JobSelector) -> None:
    click.echo(display.block(stop(find(selector), say)))


def job_command(name: str, act: Callable[..., None], about: str, *flags: click.Option) -> click.Command:
    """`act` takes the job's selector, and `flags` by their names."""

    def callback(
        job_id: str | None, store: str | None, token_file: str | None, no_auth: bool, **given: object
    ) -> int:
        _tolerate_any_text()
        try:
            selector = JobSelector(job_id or "", store or "", token_file, no_auth)
            _check(selector)
            act(selector, **given)
        except NoSingleJob as error:
            return _ask_for_job_id(error, name)
        except DlaunchError as error:
            say(str(error))
            if isinstance(error, ControlError):
                return error.exit_code
            return EXIT_USAGE if isinstance(error, RequestError) else EXIT_LAUNCHER
        return 0

    parameters = [click.Argument(["job_id"], required=False), *flags, *options.store_options()]
    return click.Command(name, None, callback, parameters, f"{about}\n\n{_WHICH_JOB}")


def _tolerate_any_text() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # ranks may print what this locale cannot
        sys.stdout.reconfigure(errors="replace")


def say(text: str) -> None:
    click.echo(f"dlaunch: {display.block(redact.masked(text))}", err=True)


def _check(selector: JobSelector) -> None:
    job_id, store = selector.job_id, selector.store
    if "://" in job_id:
        raise RequestError(f"expected a job's id, not the URL {job_id}; is --store missing before it?")
    for name in ("token_file", "no_auth"):
        typed = click.get_current_context().get_parameter_source(name) == ParameterSource.COMMANDLINE
        if typed and (not store or store.lower().startswith(("redis://", "rediss://", "redis+", "rediss+"))):
            raise RequestError(f"--{name.replace('_', '-')} goes with --store tcp://HOST:PORT")


def _ask_for_job_id(error: NoSingleJob, name: str) -> int:
    if not error.running:
        say(str(error))
        return EXIT_NO_JOB
    same_id = len({run.job_id for run in error.runs}) < len(error.runs)
    say(f"{error}; name one: dlaunch {name} JOB_ID{' --store URL' if same_id else ''}")
    jobs = [snapshot.of_record(run, error.now) for run in error.runs]
    display.console(stderr=True).print(display.listing(jobs))
    return EXIT_USAGE
