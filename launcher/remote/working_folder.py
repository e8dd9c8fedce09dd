"""The folder that the launcher was started in, and which paths lie within it."""

from __future__ import annotations

import contextlib
import os

from dlaunch.launcher.frozen import dataclass

UP = os.pardir + os.sep


@dataclass(frozen=True)
class WorkingFolder:
    path: str  # as the user knows it: a link such as /home may lead to a different mount on each host
    real_path: str

    @classmethod
    def current(cls) -> WorkingFolder:
        with contextlib.suppress(KeyError, OSError):
            if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], os.curdir):
                return cls(os.environ["PWD"], os.getcwd())
        return cls(os.getcwd(), os.getcwd())

    def relative(self, path: str) -> str | None:
        """None if it lies outside."""
        for base in (self.path, self.real_path):
            within = os.path.relpath(os.path.join(base, path), base)
            if not (within + os.sep).startswith(UP):
                return within
        return None

    def absolute(self, path: str) -> str:
        """For a path that leads out of it by `..`. Any other stays as it is."""
        return os.path.normpath(os.path.join(self.real_path, path)) if path.startswith(UP) else path
