"""What a host reports is shown as text, never as markup or terminal escapes."""

from __future__ import annotations

from dlaunch.launcher.control.display import harmless

STYLES = {"ok": "green", "skip": "dim", "warn": "bold yellow", "fail": "bold red"}


def one_line(text: str) -> str:
    return " ".join(harmless(text).split())
