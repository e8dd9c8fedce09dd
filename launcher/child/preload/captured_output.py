"""Holds back what is printed. Without contextlib, which the fork server must not import before `site`."""

from __future__ import annotations

import os
import sys


class CapturedOutput:
    def __enter__(self) -> CapturedOutput:
        self._capture = os.memfd_create("output")  # type: ignore[attr-defined, unused-ignore]
        self._saved = {fd: os.dup(fd) for fd in (1, 2)}
        for fd in self._saved:
            os.dup2(self._capture, fd)
        return self

    def has_any(self) -> bool:
        sys.stdout.flush()
        sys.stderr.flush()
        return os.fstat(self._capture).st_size > 0

    def __exit__(self, *_: object) -> None:
        for fd, original in self._saved.items():
            os.dup2(original, fd)
            os.close(original)
        os.close(self._capture)
