"""A random program against a serial oracle: random_calls.py SEED STEPS [mpi]

Every rank draws the same program, and can work out every rank's arrays. A sound call gives the oracle's
value. A refused one raises on all members, and harms nothing. Once a member has been interrupted, each call
on that group gives the oracle's value or raises. No call waits for ever.
"""

import faulthandler
import gc
import random
import sys
import traceback
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from harness import CHECKED

import dlaunch
from dlaunch import Mesh, Partial, Shard
from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.progress import progress

if "mpi" in sys.argv:
    sys.modules["dlaunch.collectives.engines.shm.native"] = None
draw, seen = random.Random(int(sys.argv[1])), Counter()
ME, SIZE = dlaunch.init().rank, dlaunch.init().size
RAISED = object()


class Interrupt(Exception):
    """As a handler of SIGALRM might raise."""


@dataclass(eq=False)
class Model:
    """What every rank knows of a group. `comm` is None outside it, and where its split has raised."""

    ranks: list
    comm: object
    interrupted: bool = False
    ring: int | None = None
    handles: list = field(default_factory=list)
    # A rank that is ahead may be interrupted in a later call, so this is judged when the group ends.
    failure: str | None = None
    parent: "Model | None" = None  # whose abort may reach this group while it forms
    messages: dict = field(default_factory=lambda: defaultdict(deque))  # by sender and receiver


def was_interrupted(group):
    return group is not None and (group.interrupted or was_interrupted(group.parent))


def interrupting(call, point, error, *, once_entered=False):
    """Raise at the `point`th of the places where Python would run a signal handler."""
    places, entered = set(), progress.entered

    def count(frame, event, _):
        if event not in ("call", "c_return") or not frame.f_globals["__name__"].startswith("dlaunch."):
            return
        if not once_entered or progress.entered != entered:
            places.add((frame.f_code, frame.f_lasti))
        if len(places) > point:
            seen["interrupted"] += 1
            raise error

    sys.setprofile(count)
    try:
        return call()
    finally:
        sys.setprofile(None)


def judge(group, call, expected, *, refused=False):
    try:
        value = call()
    except (dlaunch.DlaunchError, Interrupt, KeyboardInterrupt) as error:
        if isinstance(error, CommunicationError):
            group.failure = group.failure or traceback.format_exc()
        elif not (refused or group.interrupted):
            raise
        seen["refused" if refused else "raised"] += 1
        return RAISED
    assert not refused, f"a refused call gave {value}"
    if expected is not Ellipsis:
        np.testing.assert_equal(value, expected)
        seen["right"] += 1
    return value


def maybe_interrupted(group, call, ranks, **options):
    if draw.random() > 0.12:
        return call
    group.interrupted = True
    victim, error = draw.choice(ranks), draw.choice([Interrupt, KeyboardInterrupt])
    point = draw.randint(1, draw.choice([12, 50, 150]))
    return (lambda: interrupting(call, point, error, **options)) if victim == ME else call


def arrays(count, length=None):
    length = length or draw.choice([1, 3, 3, 100, 20_000])
    base = draw.randrange(10**6) + np.arange(length * count, dtype=float)
    return [base * (place + 1) for place in range(count)]


def wrapped(comm, name, x, length, *op):
    getattr(dlaunch.MPICommunicator(comm), name)(x, out := np.empty(length, x.dtype), *op)
    return out


def collective(group):
    from mpi4py import MPI

    comm, n = group.comm, len(group.ranks)
    xs, root = arrays(n), draw.randrange(n)
    me = group.ranks.index(ME) if ME in group.ranks else 0
    total, whole, ints = sum(xs), np.concatenate(xs), [x.astype(int) for x in xs]
    x = xs[me]
    # The sound call, its value, and a call that this rank refuses, or that differs from the others'.
    calls = {
        "all_reduce": (lambda: comm.all_reduce(x), total, lambda: comm.all_reduce(ints[me], "avg")),
        "strided": (lambda: comm.all_reduce(x[::2], "max"), xs[-1][::2], lambda: comm.all_reduce([1.0])),
        "reduce": (
            lambda: comm.reduce(x, root=root),
            total if me == root else None,
            lambda: comm.reduce(x, root=n),
        ),
        "reduce_scatter": (
            lambda: comm.reduce_scatter(x),
            np.split(total, n)[me],
            lambda: comm.reduce_scatter(x, axis=1),
        ),
        "all_gather": (lambda: comm.all_gather(x), whole, lambda: comm.all_gather(None)),
        "gather": (
            lambda: comm.gather(x, root=root),
            whole if me == root else None,
            lambda: comm.gather(x, root=-1),
        ),
        "broadcast": (lambda: comm.broadcast(x, root), xs[root], lambda: comm.broadcast(x, "first")),
        "scatter": (
            lambda: comm.scatter(x, root=root),
            np.split(xs[root], n)[me],
            lambda: comm.scatter(x, root=n),
        ),
        "all_to_all": (
            lambda: comm.all_to_all(np.split(x, n)),
            [np.split(other, n)[me] for other in xs],
            lambda: comm.all_to_all([]),
        ),
        "barrier": (lambda: comm.barrier(), None, lambda: comm.reduce(x, "mean")),
        "broadcast_object": (
            lambda: comm.broadcast_object(x[0], root),
            xs[root][0],
            lambda: comm.broadcast_object(1, None),
        ),
        "all_gather_object": (
            lambda: comm.all_gather_object(x[0]),
            [other[0] for other in xs],
            lambda: comm.all_gather_object(lambda: None),
        ),
        "Allgather": (
            lambda: wrapped(comm, "Allgather", x, len(whole)),
            whole,
            lambda: wrapped(comm, "Allgather", x, len(whole) + 1),
        ),
        "Allreduce": (
            lambda: wrapped(comm, "Allreduce", ints[me], len(x), MPI.BXOR),
            np.bitwise_xor.reduce(ints),
            lambda: wrapped(comm, "Allreduce", x, len(x), MPI.BXOR),
        ),
    }
    name = draw.choice(list(calls))
    sound, expected, bad = calls[name]
    odd = refusers(group)
    if len(odd) == 1 < n and draw.random() < 0.3 and name in ("all_reduce", "barrier"):
        bad = draw.choice([lambda: comm.all_reduce(ints[me]), lambda: comm.all_reduce(x[1:])])
    if not odd:
        sound = maybe_interrupted(group, sound, group.ranks, once_entered=name.istitle())
    if comm:
        judge(group, bad if ME in odd else sound, expected, refused=bool(odd))


def refusers(group):
    return draw.sample(group.ranks, draw.choice([1, len(group.ranks)])) if draw.random() < 0.25 else []


def gradients(group):
    n, odd = len(group.ranks), refusers(group)
    xs = [n * x for x in arrays(n)]
    sync = own = None
    if group.comm:
        own = [xs[group.ranks.index(ME)].copy() for _ in range(3)]
        sync = judge(group, lambda: dlaunch.GradientSync(group.comm, own, "all_reduce"), ...)

    def step():
        return sync(own[: 2 if ME in odd else 3])

    call = step if odd else maybe_interrupted(group, step, group.ranks, once_entered=True)
    if sync not in (None, RAISED):
        judge(group, call, [sum(xs) / n] * 3, refused=bool(odd))


def start(group):
    xs, odd = arrays(len(group.ranks)), refusers(group)

    def begin():
        return group.comm.all_reduce(xs[group.ranks.index(ME)], "mean" if ME in odd else "sum", async_op=True)

    call = begin if odd else maybe_interrupted(group, begin, group.ranks)
    handle = judge(group, call, ..., refused=ME in odd or (CHECKED and bool(odd))) if group.comm else RAISED
    group.handles.append((handle, sum(xs), bool(odd)))
    if odd:  # the ranks that refuse wait for the others' MPI
        finish(group)


def finish(group):
    while group.handles:
        handle, expected, refused = group.handles.pop(draw.randrange(len(group.handles)))
        first = maybe_interrupted(group, lambda handle=handle: handle.wait(), group.ranks)
        if handle is not RAISED:
            judge(group, first, expected, refused=refused)
            judge(group, handle.wait, expected, refused=refused)


def message(group):
    """One that is sent, and perhaps left for later, or for ever."""
    if len(group.ranks) == 1:
        return
    src, dst = draw.sample(range(len(group.ranks)), 2)
    later, refused = draw.random() < 0.5, draw.random() < 0.15
    queue = group.messages[src, dst]
    (x,) = arrays(1, 2 if later or queue else None)
    queue.append(None if refused else x)

    def send():
        group.comm.send(queue[-1], dst)

    call = send if refused else maybe_interrupted(group, send, [group.ranks[src]])
    if group.comm and group.ranks[src] == ME:
        judge(group, call, None, refused=refused)
    while queue and not later:
        expected = queue.popleft()

        def receive():
            return group.comm.recv(src)

        first = receive if expected is None else maybe_interrupted(group, receive, [group.ranks[dst]])
        if group.comm and group.ranks[dst] == ME:
            outcome = judge(group, first, expected, refused=expected is None)
            if outcome is RAISED and expected is not None:  # then it is still there, or all is refused
                judge(group, receive, expected)


def split(group):
    colors = {rank: draw.choice([0, 0, 0, 1, None]) for rank in group.ranks}
    keys, odd = {rank: draw.random() < 0.5 for rank in group.ranks}, refusers(group)

    def divide():
        return group.comm.split("red" if ME in odd else colors[ME], keys[ME])

    call = divide if odd else maybe_interrupted(group, divide, group.ranks)
    part = judge(group, call, ..., refused=bool(odd)) if group.comm else None
    for color in (0, 1) * (not odd):
        if ranks := sorted((rank for rank in group.ranks if colors[rank] == color), key=keys.get):
            comm = part if ME in ranks and part is not RAISED else None
            groups.append(Model(ranks, comm, group.interrupted, parent=group))


def subgroup(_):
    ranks, ring = draw.sample(range(SIZE), draw.randint(min(2, SIZE), SIZE)), draw.randint(1, 2)
    if not any((group.ranks, group.ring) == (ranks, ring) for group in groups):
        groups.append(Model(ranks, groups[0].comm.group(ranks, ring) if ME in ranks else None, ring=ring))


def reshard(_):
    world, (x,) = groups[0], arrays(1, 2 * SIZE)
    mesh, odd = Mesh(range(SIZE)), refusers(world)

    def there_and_back():
        pieces = dlaunch.distribute(x, mesh, [Shard(0)])
        return pieces.reshard([Shard(1) if ME in odd else Partial()]).full()

    # The script's own lines between two calls are no call's, so only one call is interrupted.
    if odd:
        judge(world, there_and_back, x, refused=True)
        return
    pieces = judge(world, lambda: dlaunch.distribute(x, mesh, [Partial()]), ...)
    call = maybe_interrupted(world, lambda: pieces.full(), world.ranks, once_entered=True)
    if pieces is not RAISED:
        judge(world, call, x)


def end(group):
    """Close it, or leave it to the garbage collector."""
    closed = groups[:] if group is groups[0] else [group]
    for each in closed:
        finish(each)
        groups.remove(each)
        ended.append(each)
        seen["left behind"] += any(each.messages.values())
    if (draw.random() < 0.5 or group.ring or not groups) and group.comm:
        group.comm.close()
        with suppress(dlaunch.DlaunchError):
            group.comm.barrier()
            raise AssertionError("a closed group works")
    group.comm = None
    gc.collect(1)
    if not groups:
        groups.append(Model(list(range(SIZE)), dlaunch.init()))


ACTIONS = {collective: 12, message: 5, start: 2, finish: 1, gradients: 1, reshard: 1, split: 2, subgroup: 1}
groups, ended = [Model(list(range(SIZE)), dlaunch.init())], []
for number in range(int(sys.argv[2])):
    faulthandler.dump_traceback_later(60, exit=True)
    group = draw.choice(groups)
    (action,) = draw.choices(list(ACTIONS), list(ACTIONS.values()))
    if draw.random() < (0.4 if group.interrupted else 0.02 * len(groups)):
        action = end
    try:
        action(group)
    except BaseException:
        print(f"step {number}: {action.__name__} on {group.ranks}", file=sys.stderr)
        raise
for group in groups + ended:
    assert not group.failure or was_interrupted(group), group.failure
faulthandler.cancel_dump_traceback_later()
assert all(seen[kind] for kind in ("right", "refused", "raised", "interrupted")), seen
assert seen["left behind"] or SIZE == 1, seen
print("as the oracle says:", dict(seen))
