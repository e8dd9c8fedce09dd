"""TORCHELASTIC_ERROR_FILE, where torch's `@record` writes a rank's exception."""

from __future__ import annotations

import contextlib
import os


class ErrorFiles:
    """Each lies beside its rank's log, or else in a temporary folder that stays only if one was written."""

    def __init__(self) -> None:
        self._temporary = ""

    def variables(self, rank: int, log: str) -> dict[str, str]:
        try:
            return {"TORCHELASTIC_ERROR_FILE": self._prepare(rank, log)}
        except OSError:  # torch then logs the exception, and the verdict has it in any case
            return {}

    def close(self) -> None:
        if self._temporary:
            with contextlib.suppress(OSError):
                os.rmdir(self._temporary)

    def _prepare(self, rank: int, log: str) -> str:
        if log:
            os.makedirs(os.path.dirname(log), exist_ok=True)
            return os.path.join(os.path.dirname(log), "error.json")
        import tempfile

        self._temporary = self._temporary or tempfile.mkdtemp(prefix="dlaunch-errors-")
        return os.path.join(self._temporary, f"error-{rank}.json")
