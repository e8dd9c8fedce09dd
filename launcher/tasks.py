"""Work beside the agent: tasks that have an owner, calls on threads, and the queue that they report to."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from dlaunch.store.retry import BlockingCall

T = TypeVar("T")


class Tasks:
    """Whatever one of them raises goes to `on_error`."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_error(error)


class Inbox(Generic[T]):
    """A queue that any thread may post to, also before there is an event loop to read it."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._reader: asyncio.Future[None] | None = None

    def post(self, item: T) -> None:
        self._items.append(item)
        if reader := self._reader:
            _resolve_from_thread(reader)

    async def get(self, timeout: float | None = None) -> T | None:
        self._reader = asyncio.get_running_loop().create_future()
        try:
            if not self._items:
                await asyncio.wait([self._reader], timeout=timeout)
        finally:
            self._reader = None
        return self._items.popleft() if self._items else None


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that is stuck does not keep the process from exiting."""
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    running = BlockingCall(call, lambda: _resolve_from_thread(done))
    await done
    return running.result()


async def first_of(*works: Coroutine[Any, Any, object]) -> None:
    """Until one has ended. The others are cancelled."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


def _resolve_from_thread(future: asyncio.Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(None))
