"""Writes on a thread, so that a slow reader or a stuck disk never holds up supervision."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

HIGH_WATER = 4 << 20
_CHUNK = 1 << 16


class Writer:
    """Callbacks run on the writer's thread. After an error, further output is discarded."""

    def __init__(self, on_error: Callable[[str, OSError], None], on_progress: Callable[[], None]) -> None:
        self._on_error, self._on_progress = on_error, on_progress
        self._queue: list[tuple[int | str, bytes | None]] = []
        self._changed = threading.Condition()
        self._files: dict[str, int] = {}
        self._broken: set[int | str] = set()
        self.backlog = 0
        self.awaited = False  # someone wants to hear of progress
        threading.Thread(target=self._work, name="dlaunch-writer", daemon=True).start()

    def write(self, target: int | str, data: bytes | None) -> None:
        """`target` is a descriptor, or the path of a file to append to, which None closes."""
        with self._changed:
            self._queue.append((target, data))
            self.backlog += len(data or b"")
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                batch, self._queue = self._queue, []
            for target, data in batch:
                if data is not None:
                    self._deliver(target, memoryview(data))
                elif target in self._files:
                    os.close(self._files.pop(str(target)))

    def _deliver(self, target: int | str, data: memoryview) -> None:
        while True:
            done = len(data)
            try:
                if target not in self._broken:
                    fd = target if isinstance(target, int) else self._open(target)
                    done = os.write(fd, data[:_CHUNK]) if data else 0
            except BlockingIOError:  # whoever shares the descriptor made it non-blocking
                poller = select.poll()
                poller.register(fd, select.POLLOUT)
                poller.poll()
                continue
            except OSError as error:
                self._broken.add(target)
                self._on_error({1: "stdout", 2: "stderr"}.get(target, str(target)), error)  # type: ignore[arg-type]
            with self._changed:
                self.backlog -= done
            if self.awaited:
                self._on_progress()
            if not (data := data[done:]):
                return

    def _open(self, path: str) -> int:
        if path not in self._files:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._files[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        return self._files[path]
