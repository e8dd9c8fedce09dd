"""The output of nodes that have no files of `--detach` and do not answer: their log files, or last lines."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.control import display
from dlaunch.launcher.control.logs.merge import Source
from dlaunch.launcher.control.logs.printer import Printer
from dlaunch.launcher.events import LogFile
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.chunks import Chunk
from dlaunch.launcher.output.console import STDERR
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.record.entry import Entry

_ADVICE = "--detach and --log-dir keep more"


def show(entries: Sequence[Entry], printer: Printer, rank: str) -> None:
    logs = {log.path: log for entry in entries for log in entry.logs if chunks.is_chosen(log.label, rank)}
    in_order = sorted(logs.values(), key=lambda log: (log.attempt, len(log.label), log.label))
    found = [log for log in in_order if os.path.isfile(log.path) and os.access(log.path, os.R_OK)]
    if found:
        printer.say(_describe(found))
    for log in found:
        _show_file(log, printer)
    if missing := sorted(logs.keys() - {log.path for log in found}):
        printer.say(f"cannot read {formatting.some(missing, limit=2)}: deleted, or on another host")
    last = max((log.attempt for log in in_order), default=0)
    shown = {log.label for log in found} - {
        logs[path].label for path in missing if logs[path].attempt == last
    }
    _show_last_lines(entries, printer, rank, shown)


def _describe(logs: Sequence[LogFile]) -> str:
    folder = os.path.commonpath([os.path.dirname(log.path) for log in logs])
    text = f"these are the log files in {folder}, one after another"
    if any(log.is_shared for log in logs):
        return f"{text}; other runs may have added to them"
    return text + (f", from attempt {logs[0].attempt + 1}" if logs[0].attempt > 0 else "")


def _show_file(log: LogFile, printer: Printer) -> None:
    flags, source = chunks.IS_STDERR if log.stream == STDERR else 0, Source(log.path)
    chunk = Chunk(log.attempt, 0.0, flags, os.fsencode(log.label), os.fsencode(log.prefix))
    with open(log.path, "rb") as file:
        while data := file.read(chunks.MAX_DATA):
            printer.show([(source, chunk._replace(data=data))])
    printer.end_lines()


def _show_last_lines(entries: Sequence[Entry], printer: Printer, rank: str, shown: set[str]) -> None:
    attempt = max((entry.view.attempt for entry in entries), default=0)
    views = {view.rank: view for entry in entries for view in entry.view.ranks}
    names = RankNames.of(views.values())
    output = {
        int(number): lines
        for entry in entries
        for number, lines in entry.output.items()
        if entry.view.attempt == attempt and lines
    }
    labels = {number: names.label(number) for number in sorted(output)}
    wanted = [
        number for number, label in labels.items() if chunks.is_chosen(label, rank) and label not in shown
    ]
    if wanted:
        printer.say(f"only the last lines of {names.describe(*wanted)} are in the record; {_ADVICE}")
    elif not shown:
        printer.say(f"no output{f' of rank {rank}' if rank else ''} is in the record; {_ADVICE}")
    for number in wanted:
        prefix = f"[{labels[number]}] " if max(len(views), len(output)) > 1 or number else ""
        text = "".join(f"{prefix}{display.one_line(line)}\n" for line in output[number])
        printer.show([(Source(""), Chunk(attempt, 0.0, 0, data=text.encode()))])
