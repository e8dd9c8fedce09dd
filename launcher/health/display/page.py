"""`--html`: one page that needs no script and no other file."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from importlib import resources

from dlaunch.launcher.errors import UsageError
from dlaunch.launcher.health.display import summary
from dlaunch.launcher.health.display.heat_map import SHADES, escaped, fastest, heat_map
from dlaunch.launcher.health.findings import Findings
from dlaunch.launcher.health.links.speed import rate


def require_writable(path: str) -> None:
    """Refuse a path before the check starts. A file that is there is left as it is."""
    try:
        if not os.path.exists(path):
            open(path, "a").close()
            os.unlink(os.path.realpath(path))
        elif os.path.isfile(path) or os.path.isdir(path):  # opening a pipe would end its reader
            open(path, "a").close()
    except OSError as error:
        raise _unwritable(path, error) from None


def write_page(findings: Findings, path: str) -> None:
    page = as_html(findings)
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: str, error: OSError) -> UsageError:
    return UsageError(f"--html: cannot write {path!r}: {error.strerror}; name a file in a writable folder")


def as_html(findings: Findings) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
            """style-src 'unsafe-inline'">""",
            f"<title>{summary.verdict(findings)}: dlaunch health-check</title>",
            f"<style>{style}</style></head><body><main>",
            *_body(findings),
            "</main></body></html>\n",
        ]
    )


def _body(findings: Findings) -> Iterator[str]:
    yield f'<header class="{findings.status}">'
    yield f'<p class="quiet">dlaunch health-check &middot; {time.strftime("%Y-%m-%d %H:%M %Z")}</p>'
    yield f"<h1>{summary.verdict(findings)}</h1><p>{summary.headline(findings)}</p>"
    for status, kind, names in summary.culprits(findings):
        yield f'<p class="culprit {status}"><b>{kind}</b> {escaped(names.replace(" <-> ", " ↔ "))}</p>'
    yield "</header>"
    rows = summary.rows(findings)
    problems = [row for status in ("fail", "warn") for row in rows if row.status == status]
    others = [row for row in rows if row.status in ("ok", "skip")]
    yield from _table("What to fix", problems, findings)
    if findings.links:
        yield "<section><h2>Links</h2>"
        yield '<p class="quiet">From row to column. Point at a cell for its figures.</p>'
        yield f'<div class="map">{heat_map(findings)}</div>{_legend(findings)}</section>'
    yield from _table("Other checks" if problems else "Checks", others, findings)


def _table(title: str, rows: Sequence[summary.Row], findings: Findings) -> Iterator[str]:
    if not rows:
        return
    yield f"<section><h2>{title}</h2><table>"
    yield "<tr><th>Status</th><th>Check</th><th>Hosts</th><th>Detail</th></tr>"
    for row in rows:
        yield f'<tr class="{row.status}"><td><span class="badge">{row.status}</span></td>'
        hosts = summary.host_list(row.hosts, findings.hosts)
        yield f"<td>{escaped(row.name)}</td><td>{escaped(hosts)}</td><td>"
        if any(check.detail != row.detail for check in row.checks) or 4 < len(row.hosts) < len(
            findings.hosts
        ):
            yield f"<details><summary>{_prose(row.detail)}</summary>"
            yield from (f"<p><b>{escaped(check.host)}</b> {_prose(check.detail)}</p>" for check in row.checks)
            yield "</details>"
        else:
            yield _prose(row.detail)
        if row.fix:
            yield f'<p class="fix"><b>Fix:</b> {_prose(row.fix)}</p>'
        yield "</td></tr>"
    yield "</table></section>"


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escaped(text))


def _legend(findings: Findings) -> str:
    if best := fastest(findings):
        scale = (
            "".join(f'<i class="shade{shade}"></i>' for shade in range(SHADES)) + f" ok, up to {rate(best)}"
        )
    else:
        scale = f'<i class="shade{SHADES // 2}"></i> ok'
    kinds = {"slow": "slow", "broken": "broken", "untried": "not tried"}
    keys = [scale, *(f'<i class="{kind}"></i> {word}' for kind, word in kinds.items())]
    return f'<p class="legend quiet">{"".join(f"<span>{key}</span>" for key in keys)}</p>'
