"""One page that needs no script and no other file. What came from a job or a host is shown as text."""

from __future__ import annotations

import html
import os
import re
import time
from collections.abc import Iterable
from importlib import resources

from dlaunch.launcher.control.display import harmless
from dlaunch.launcher.errors import RequestError


def as_html(title: str, style: str, body: Iterable[str]) -> str:
    """`style` adds to the one that all pages share."""
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
            """style-src 'unsafe-inline'">""",
            f"<title>{escaped(title)}</title>",
            f"<style>{stylesheet(__package__, 'page.css')}{style}</style></head><body><main>",
            *body,
            "</main></body></html>\n",
        ]
    )


def stylesheet(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


def dateline(command: str) -> str:
    return f'<p class="quiet">{command} &middot; {time.strftime("%Y-%m-%d %H:%M %Z")}</p>'


def legend(keys: Iterable[str]) -> str:
    return f'<p class="legend quiet">{"".join(f"<span>{key}</span>" for key in keys)}</p>'


def escaped(text: str) -> str:
    return html.escape(" ".join(harmless(text).split()))


def prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escaped(text))


def preformatted(text: str) -> str:
    return f"<pre>{html.escape(harmless(text))}</pre>"


def require_writable(path: str, option: str = "--html") -> None:
    """Refuse a path before the work starts. A file that is there is left as it is."""
    try:
        if not os.path.exists(path):
            open(path, "a").close()
            os.unlink(os.path.realpath(path))
        elif os.path.isfile(path) or os.path.isdir(path):  # opening a pipe would end its reader
            open(path, "a").close()
    except OSError as error:
        raise _unwritable(option, path, error) from None


def write(page: str, path: str, option: str = "--html") -> None:
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise _unwritable(option, path, error) from None


def _unwritable(option: str, path: str, error: OSError) -> RequestError:
    return RequestError(
        f"{option}: cannot write {path!r}: {error.strerror}; name a file in a writable folder"
    )
