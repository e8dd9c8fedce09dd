"""The table of checks with their fixes, the matrix of links, and the verdict."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from dlaunch.launcher.control.display import console as plain_console
from dlaunch.launcher.health.display import summary
from dlaunch.launcher.health.display.matrix import matrix
from dlaunch.launcher.health.display.summary import STYLES, one_line
from dlaunch.launcher.health.findings import Findings

_MOST_ROWS_OF_A_PROBLEM = 10
_WIDEST_HOSTS, _NARROWEST_DETAIL = 22, 30
_STATUS_WIDTH = 6
_PIPE_WIDTH = 80
_COMMAND, _GLUE = re.compile("`[^`]*`"), "\0"


def show(findings: Findings, console: Console | None = None) -> None:
    """Print to stdout, unless given a console."""
    console = console or plain_console()
    lines = list(_table(findings, console.width))
    if findings.links:
        lines += [Text(), *matrix(findings, console.width if console.is_terminal else _PIPE_WIDTH)]
    lines.append(Text())
    for status, kind, names in summary.culprits(findings):
        lines.append(Text.assemble((f"{kind}:", STYLES[status]), " ", one_line(names)))
    verdict = (f"{summary.verdict(findings)}:", STYLES[findings.status])
    lines.append(Text.assemble(verdict, " ", summary.headline(findings)))
    for line in lines:
        line.plain = line.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(line, soft_wrap=True)


def _table(findings: Findings, width: int) -> Iterator[Text]:
    rows = [(row, one_line(summary.host_list(row.hosts, findings.hosts))) for row in summary.rows(findings)]
    name_width = max((len(one_line(row.name)) for row, _ in rows), default=0) + 2
    hosts_width = 0
    if len(findings.hosts) > 1 or any(
        row.hosts != findings.hosts or row.name == "endpoint" for row, _ in rows
    ):
        hosts_width = max((len(hosts) for _, hosts in rows if len(hosts) <= _WIDEST_HOSTS), default=0) + 2
    indent = _STATUS_WIDTH + name_width + hosts_width
    for (status, name), group in itertools.groupby(rows, key=lambda item: (item[0].status, item[0].name)):
        alike = list(group)
        for row, hosts in alike[:_MOST_ROWS_OF_A_PROBLEM]:
            head = Text.assemble(
                (status.ljust(_STATUS_WIDTH), STYLES[status]), one_line(name).ljust(name_width)
            )
            if hosts_width:
                head.append(f"{hosts}  ".ljust(hosts_width))
            yield from _hanging(head, row.detail, indent, width, "dim" if status == "skip" else "")
            if row.fix:
                head = Text.assemble(" " * _STATUS_WIDTH, ("fix: ", "bold cyan"))
                yield from _hanging(head, row.fix, len(head), width, "cyan")
        if rest := len(alike[_MOST_ROWS_OF_A_PROBLEM:]):
            yield Text(f"{' ' * _STATUS_WIDTH}and {rest} more of {one_line(name)}; --json lists all", "dim")


def _hanging(head: Text, body: str, indent: int, width: int, style: str) -> Iterator[Text]:
    """Words and `commands` stay whole, so that they can be copied."""
    if width - len(head) < _NARROWEST_DETAIL:
        head.rstrip()
        yield head
        indent = _STATUS_WIDTH
        head = Text(" " * indent)
    lines = textwrap.wrap(
        _COMMAND.sub(lambda command: command[0].replace(" ", _GLUE), one_line(body)),
        max(width, len(head) + 1),
        initial_indent=" " * len(head),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    first, *rest = [line.replace(_GLUE, " ") for line in lines] or [""]
    yield Text.assemble(head, (first[len(head) :], style))
    for line in rest:
        yield Text(line, style)
