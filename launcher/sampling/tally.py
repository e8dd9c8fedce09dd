"""Counts one rank's stacks by process, and makes profiles of a bounded size from them."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.views import Frame, Profile, WorkerStack
from dlaunch.launcher.sampling.cpython import RawStack

THREADS = -1  # the place of the rank's other threads. Its main thread has 0, and its children what follows.
_OUTERMOST, _INNERMOST = 40, 120  # what is kept of a deeper stack
_LONGEST_NAME = 300
_IDLE = ("/threading.py", "/queue.py", "/concurrent/futures/thread.py")
_HELPERS = ("/multiprocessing/resource_tracker.py", "/multiprocessing/forkserver.py")
_SKIPPED = Frame("", 0, "...", is_library=True)


def as_raw(stack: Sequence[Frame]) -> RawStack:
    return tuple((frame.file, frame.line, frame.function) for frame in reversed(stack))


def own_part(stack: RawStack) -> RawStack:
    """A forked child still has its parent's frames beneath its own. Python's helpers have no part."""
    for depth, (file, _, function) in enumerate(stack):
        if function == "_bootstrap" and file.endswith(
            ("/multiprocessing/process.py", "/multiprocess/process.py")
        ):
            return stack[:depth]
        if function == "main" and file.endswith(_HELPERS):
            return ()
    return stack


def is_loader(stack: RawStack) -> bool:
    """torch and Paddle give their workers' loop the same name."""
    return any(function == "_worker_loop" and file.endswith("/worker.py") for file, _, function in stack)


def readable(stack: RawStack) -> list[Frame]:
    built = frames.build(stack)
    if len(built) > _OUTERMOST + _INNERMOST:
        built[_OUTERMOST:-_INNERMOST] = [_SKIPPED]
    return [
        frame
        if len(frame.file) + len(frame.function) <= _LONGEST_NAME
        else dataclasses.replace(
            frame, file=frame.file[-_LONGEST_NAME:], function=frame.function[:_LONGEST_NAME]
        )
        for frame in built
    ]


def child_names(loaders: Mapping[int, bool]) -> dict[int, str]:
    """From whether each place holds a DataLoader's worker. Both kinds count from 0, as they were started."""
    names, counts = {}, Counter[str]()
    for place in sorted(loaders):
        kind = "worker" if loaders[place] else "child"
        names[place] = f"{kind} {counts[kind]}"
        counts[kind] += 1
    return names


def of_children(stacks: Mapping[int, RawStack]) -> list[WorkerStack]:
    """From each place's stack. Equal ones come once."""
    own = {place: own_part(stack) for place, stack in stacks.items() if stack}
    alike: dict[RawStack, list[str]] = {}
    for place, name in child_names({place: is_loader(stack) for place, stack in own.items()}).items():
        alike.setdefault(own[place], []).append(name)
    return [WorkerStack(names, readable(stack)) for stack, names in alike.items()]


class Tally:
    def __init__(self, rank: int) -> None:
        self.rank, self.rounds, self.seconds, self.caveat = rank, 0, 0.0, ""
        self._counts: defaultdict[int, Counter[RawStack]] = defaultdict(Counter)

    def add(self, place: int, stack: RawStack, count: int = 1) -> None:
        if place > 0:
            stack = own_part(stack)
        if stack and (place != THREADS or not stack[0][0].endswith(_IDLE)):
            self._counts[place][stack] += count

    @property
    def is_empty(self) -> bool:
        return not self._counts

    def profiles(self, most_stacks: int) -> list[Profile]:
        """The main thread's comes first, even if it is empty."""
        counts = {0: Counter[RawStack](), **self._counts}
        loaders = {place: any(map(is_loader, seen)) for place, seen in counts.items() if place > 0}
        names = {0: "main", THREADS: "threads", **child_names(loaders)}
        each = most_stacks // len(counts)
        found = [self._profile(name, counts[place], each) for place, name in names.items() if place in counts]
        return [profile for profile in found if profile.stacks or profile.process == "main"]

    def _profile(self, process: str, seen: Counter[RawStack], most_stacks: int) -> Profile:
        counts = Counter[tuple[Frame, ...]]()
        for raw, count in seen.items():
            stack = readable(raw)
            if stack and not (process == "threads" and frames.is_our_thread(stack)):
                counts[tuple(stack)] += count
        numbers: dict[Frame, int] = {}
        stacks = [
            ([numbers.setdefault(frame, len(numbers)) for frame in stack], count)
            for stack, count in coarsened(counts, most_stacks).most_common()
        ]
        return Profile(self.rank, process, self.seconds, self.rounds, list(numbers), stacks, self.caveat)


def coarsened(counts: Counter[tuple[Frame, ...]], most: int) -> Counter[tuple[Frame, ...]]:
    """The rarest stacks lose their inner frames until few enough differ. No sample is lost."""
    while len(counts) > max(most, 1):
        ordered, keep = counts.most_common(), most // 2
        depth = max(len(stack) for stack, _ in ordered[keep:]) * 3 // 4
        counts = Counter(dict(ordered[:keep]))
        for stack, count in ordered[keep:]:
            counts[stack[:depth] or (_SKIPPED,)] += count
    return counts
