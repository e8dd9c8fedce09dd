"""Each rank spends argv[1] seconds in something that reads like a collective, and is none."""

import multiprocessing
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from time import sleep as barrier

import torch
import torch.distributed as dist

import dlaunch

SECONDS = float(sys.argv[1])


def later(action, *arguments):
    threading.Timer(SECONDS, action, arguments).start()


def plain_socket():
    ours, theirs = socket.socketpair()
    later(theirs.send, b"x")
    ours.recv(1)


def socket_from_a_call():
    pair = list(socket.socketpair())
    later(pair[0].send, b"x")
    pair.copy().pop().recv(1)


def pipe():
    ours, theirs = multiprocessing.Pipe()
    later(theirs.send, 1)
    ours.recv()


def thread_barrier():
    meeting = threading.Barrier(2)
    later(meeting.wait)
    meeting.wait()


def child():
    subprocess.Popen(["sleep", str(SECONDS)]).wait()


def own_names():
    barrier(SECONDS)  # comm.Allreduce(x), or comm.recv()


def future():
    result = torch.futures.Future()
    later(result.set_result, 1)
    result.wait()


def all_reduce():
    items = queue.Queue()
    later(items.put, 1)
    items.get()


def listener():
    """Only another thread waits for a message."""
    got = queue.Queue()
    threading.Thread(target=lambda: got.put(comm.recv(0))).start()
    ThreadPoolExecutor().submit(all_reduce).result()
    return got


KINDS = [plain_socket, socket_from_a_call, pipe, thread_barrier, child, own_names, future, listener]
comm = dlaunch.init()
dist.init_process_group("gloo")
dist.barrier()
print("all have started", file=sys.stderr)
got = KINDS[comm.rank]()
if comm.rank == 0:
    comm.send(torch.ones(1), KINDS.index(listener))
if got:
    got.get()
