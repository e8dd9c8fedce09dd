"""Shows a job's output from wherever it is, and says what is missing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.control import display, snapshot, stop
from dlaunch.launcher.control.client import JobUnreachable
from dlaunch.launcher.control.logs import recorded
from dlaunch.launcher.control.logs.nodes import Nodes
from dlaunch.launcher.control.logs.printer import Printer
from dlaunch.launcher.control.logs.reader import Reader
from dlaunch.launcher.control.lookup import FoundJob, NoSuchJob
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.detach import ERRORS
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.record import archive
from dlaunch.launcher.record.archive import Run
from dlaunch.launcher.record.entry import Entry

_LONGEST_ERRORS = 1 << 20
_MOST_RANKS = 1 << 20  # whatever a damaged record says


def show(found: FoundJob, *, follow: bool, rank: str) -> None:
    printer = Printer(by_rank=bool(rank))
    with Nodes(rank) as nodes:
        reader = Reader(found, nodes, rank)
        _check_rank(reader, rank)
        # Without this, it would follow for hours and show nothing.
        is_in_vain = bool(nodes.problem) and not reader.sources and _has_begun(reader)
        goes_on, refused = follow and not is_in_vain, set[str]()
        to_the_end = goes_on or not reader.is_running
        for batch in reader.read(follow=goes_on):
            if more := nodes.refusals.keys() - refused:
                refused |= more
                hosts = _hosts(map(nodes.hosts.get, more))
                printer.say(f"the job shows no output of {hosts}: {nodes.refusals[min(more)]}")
            printer.show(batch)
    printer.end_lines()
    if goes_on:
        stop.wait_for_agents(reader.found)  # they write --report last
    reader.found = reader.found.reread()
    _show_unheard(reader, nodes, printer, rank)
    _show_ending(reader, printer, rank, to_the_end=to_the_end)
    printer.close()
    if follow and is_in_vain and reader.is_running:
        raise JobUnreachable(f"cannot follow job {found.job_id}: {nodes.problem}")


def _entries(reader: Reader) -> list[Entry]:
    return [node.entry for node in reader.found.run.nodes] if reader.found.run else []


def _has_begun(reader: Reader) -> bool:
    """Before that, its store may be yet to come."""
    return any(entry.view.attempt >= 0 and not entry.is_detached for entry in _entries(reader))


def _check_rank(reader: Reader, rank: str) -> None:
    """Refuses only what the record says the job lacks. Its ranks may yet spawn others."""
    entry = max(_entries(reader), key=lambda entry: entry.world_size, default=None)
    if not (rank and entry and entry.world_size) or "spawn" in rank:
        return
    names, numbers = RankNames(tuple(entry.roles)), range(min(entry.world_size, _MOST_RANKS))
    if not any(chunks.is_chosen(names.label(number), rank) for number in numbers):
        example = f"; name one as in --rank {names.label(0)}" if entry.roles else ""
        raise RequestError(f"the job has no rank {rank}, but {names.describe(*numbers)}{example}")


def _show_unheard(reader: Reader, nodes: Nodes, printer: Printer, rank: str) -> None:
    """What there is of the nodes that have neither files here nor answered."""
    sources, entries, launcher = reader.sources.values(), _entries(reader), reader.launcher
    heard = {source.node_id for source in sources if source.has_spoken}
    if not entries and not heard:
        raise _explain_silence(nodes)
    if heard and launcher and launcher.entry.is_detached:
        return
    if nodes.problem and reader.is_running and not heard:
        printer.say(f"cannot ask job {reader.found.job_id}: {nodes.problem}")
    unheard = {
        entry.view.id: entry for entry in entries if entry.view.attempt >= 0 and entry.view.id not in heard
    }
    if heard and launcher:
        unheard.pop(launcher.entry.view.id, None)
    if unheard:
        recorded.show(list(unheard.values()), printer, rank)
    silent = [each.host for each in sources if each.node_id not in {*heard, *unheard, *nodes.refusals}]
    if silent and heard:
        printer.say(f"no answer from {_hosts(silent)}, so that output is missing")
    elif not launcher and not nodes.hosts and len(entries) < max(entry.nnodes for entry in entries):
        hosts = _hosts(entry.view.host for entry in entries)
        printer.say(f"this is only the output of {hosts}; the job's other nodes have homes of their own")


def _show_ending(reader: Reader, printer: Printer, rank: str, *, to_the_end: bool) -> None:
    run, launcher = reader.found.run, reader.launcher
    job = run and snapshot.of_record(Run([launcher]) if launcher else run, reader.found.now)
    heard = [source for source in reader.sources.values() if source.has_spoken]
    if rank and heard and not printer.has_shown_output:
        printer.say(f"there is no output of rank {rank}")
    if printer.has_hidden_output:
        printer.say("the job's options keep some output off its console; --rank R shows all of a rank's")
    if job and not rank:
        _show_errors(reader, printer)
    if job and not heard and (job.attempt < 0 or not rank):
        printer.say(job.verdict or f"job {job.job_id} {display.headline(job)}")
    elif job and job.state == "dead":
        printer.say(f"job {job.job_id} {display.headline(job)}")
    elif cut := [each.host for each in heard if each.is_cut_short or (to_the_end and not each.has_ended)]:
        printer.say(f"the output of {_hosts(cut)} breaks off before its end")


def _hosts(names: Iterable[str | None]) -> str:
    return formatting.some(sorted({name or "a node" for name in names}))


def _explain_silence(nodes: Nodes) -> Exception:
    if nodes.client and not nodes.hosts:
        return NoSuchJob(f"job {nodes.client.job_id} has ended; run this where it has its record")
    return JobUnreachable(nodes.problem or "no node of the job has given its output")


def _show_errors(reader: Reader, printer: Printer) -> None:
    errors = []
    for node in reader.found.run.nodes if reader.found.run else ():
        with contextlib.suppress(OSError, ValueError):
            path = os.path.join(node.stem + archive.OUTPUT, ERRORS)
            errors.append(codec.read_file(path, _LONGEST_ERRORS))
    for data in filter(None, errors):
        printer.say(data.decode(errors="replace").strip().removeprefix("dlaunch: "))
