"""`-vv`: dlaunch's log on the console."""

from __future__ import annotations

import dataclasses
import logging

from dlaunch.launcher.output.console import Console

_LONGEST_TEXT = 200


def show_on(console: Console, host: str) -> None:
    handler = _ConsoleHandler(console)
    handler.setFormatter(logging.Formatter(f"%(asctime)s.%(msecs)03d {host} %(name)s: %(message)s", "%X"))
    logger = logging.getLogger("dlaunch")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        record.name = record.name.removeprefix("dlaunch.")
        record.args = tuple(
            _brief(each) if dataclasses.is_dataclass(each) else each for each in record.args or ()
        )
        self._console.call_from_thread(self._console.say, self.format(record))


def _brief(value: object) -> str:
    """Like repr, without the fields that are empty or have their defaults."""
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    if not dataclasses.is_dataclass(value):
        return repr(value)[:_LONGEST_TEXT]
    shown = [
        f"{field.name}={_brief(held)}"
        for field in dataclasses.fields(value)
        if field.repr and (held := getattr(value, field.name)) not in (field.default, "", [], {})
    ]
    return f"{type(value).__name__}({', '.join(shown)})"
