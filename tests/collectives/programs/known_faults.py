"""Refusals, real signals and leftover messages, each placed by hand, on two ranks: known_faults.py [mpi]"""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
from harness import refused

import dlaunch
from dlaunch.collectives.progress import progress

if "mpi" in sys.argv:
    sys.modules["dlaunch.collectives.engines.shm.native"] = None
world = dlaunch.init()
rank = world.rank


@contextmanager
def interrupted():
    """In a call that waits for a peer, who comes only afterwards."""
    ticks = []

    def tick(*_):
        ticks.extend([None] * bool(progress.current))
        if len(ticks) == 3:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    with np.testing.assert_raises(KeyboardInterrupt):
        yield


def a_refused_call_raises_on_both():
    with refused("average does not fit"):
        world.all_reduce(np.array([[1.0], [0]][rank]), "avg")
    assert world.all_reduce(np.array([[2.0], [200.0]][rank]), "avg") == 101


def the_scripts_own_error_in_a_gradient_sync_raises_on_both():
    def gradients():
        yield np.ones(2) * (1 / (1 - rank))

    with np.testing.assert_raises([dlaunch.DlaunchError, ZeroDivisionError][rank]):
        dlaunch.GradientSync(world, gradients())
    assert world.all_gather_object(rank) == [0, 1]


def an_interrupted_recv_loses_nothing():
    part = world.split(0)
    if rank:
        with interrupted():
            part.recv(0)
    world.barrier()
    for number in (1, 2, 3):
        if rank:
            assert part.recv(0) == number
        else:
            part.send(np.array(number), 1)


def after_an_interrupted_collective_both_refuse():
    for call in (
        lambda part: part.broadcast(np.ones(1)),
        lambda part: part.all_reduce(np.ones(1)),
        lambda part: part.all_reduce(np.ones(50_000)),
        lambda part: part.split(0),
    ):
        part = world.split(0)
        part.broadcast(np.zeros(1))
        if rank:
            with interrupted():
                call(part)
        world.barrier()
        for _ in range(2):
            with refused("rank 1 was interrupted"):
                call(part)
                part.barrier()  # its peer's share of the first may have been on its way
        part.close()


def an_interrupted_wait_gives_the_sum_or_raises():
    part = world.split(0)
    if rank:
        handle = part.all_reduce(np.ones(1), async_op=True)
        with interrupted():
            handle.wait()
    world.barrier()
    try:
        assert (handle if rank else part.all_reduce(np.ones(1), async_op=True)).wait() == 2
    except dlaunch.DlaunchError as error:
        assert "rank 1 was interrupted" in str(error)
    part.close()


def a_split_that_is_interrupted_between_its_transfers_leaves_nobody_waiting():
    part = world.split(0)
    with mock.patch("pickle.loads", side_effect=KeyboardInterrupt) if rank else nullcontext():
        np.testing.assert_raises([dlaunch.DlaunchError, KeyboardInterrupt][rank], part.split, 0)
    part.close()


def no_message_outlives_its_group():
    for number in range(4):
        part = world.split(0)
        if rank:
            assert part.recv(0) == number
        else:
            part.send(np.array(number), 1)
            part.send(np.array(-1), 1)
        world.barrier()
        if number % 2:
            part.close()
        del part


def ranks_that_differ_in_a_size_both_raise():
    for lengths in ((1, 2), (1, 50_000), (50_000, 50_001)):
        with refused("disagree"):
            world.all_reduce(np.ones(lengths[rank]))


def ranks_that_differ_in_a_gathers_root_both_raise_and_leave_nothing_behind():
    for roots in ((1, 0), (0, 1)):
        with refused("disagree", "gather(root=0)", "gather(root=1)"):
            world.gather(np.array([-1]), root=roots[rank])
    np.testing.assert_equal(world.gather(np.array([rank])), None if rank else [0, 1])


def a_mismatch_names_its_own_threads_call():
    """Rank 0 makes a whole call on another thread while its first one waits."""
    part = world.split(0)

    def overtake():
        while not progress.current:
            time.sleep(0.01)
        part.barrier()

    for call, words in [
        (lambda: world.all_reduce(np.ones(1 + rank)), ": all_reduce({} of float64, op='sum')"),
        (lambda: world.reduce(np.ones(1 + rank)), ": reduce({} of float64, op='sum', root=0)"),
    ]:
        with ThreadPoolExecutor() as other:
            part.barrier() if rank else other.submit(overtake)
            with refused(words.format(1), words.format(2)):
                call()


a_refused_call_raises_on_both()
the_scripts_own_error_in_a_gradient_sync_raises_on_both()
an_interrupted_recv_loses_nothing()
after_an_interrupted_collective_both_refuse()
an_interrupted_wait_gives_the_sum_or_raises()
a_split_that_is_interrupted_between_its_transfers_leaves_nobody_waiting()
no_message_outlives_its_group()
ranks_that_differ_in_a_size_both_raise()
ranks_that_differ_in_a_gathers_root_both_raise_and_leave_nothing_behind()
a_mismatch_names_its_own_threads_call()
print("in step", "shared memory" in repr(world))
