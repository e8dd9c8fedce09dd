"""`family.py CASE`: a rank, and what it spawns. Each is this file."""

import os
import signal
import sys
import time

from mpi4py import MPI

case, world, parent = sys.argv[1], MPI.COMM_WORLD, MPI.Comm.Get_parent()


def spawn(case, count=1, **info):
    return MPI.COMM_SELF.Spawn(sys.executable, [__file__, case], count, MPI.Info.Create(info))


def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)


def be_spawned():
    if case == "nested":
        spawn("brief").Disconnect()
    elif case == "init":
        import dlaunch

        print("own world", dlaunch.init().size, os.environ["RANK"], os.environ["WORLD_SIZE"])
        try:
            dlaunch.State({})
        except Exception as error:
            print(error)
    elif case == "idle":
        print("idle, pid", os.getpid())
        parent.bcast(None, root=0)
    elif case == "where":
        print("on", os.uname().nodename, world.allreduce(1))
    elif case == "freezes":
        time.sleep(600)
    elif case == "once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    elif case == "once":
        parent.send("mended", dest=0)
    elif world.rank == 1 and case == "raises":
        raise ValueError("bad task")
    elif world.rank == 1 and case == "aborts":
        world.Abort(7)
    elif world.rank == 1 and case == "vanishes":
        os._exit(0)
    elif case == "returns":
        return
    parent.Disconnect()


def refused(*arguments, **info):
    try:
        MPI.COMM_SELF.Spawn(*arguments, info=MPI.Info.Create(info))
    except MPI.Exception:
        print("refused")


def lead_a_long_life():
    refused("no-such-program", [], 1)
    refused(sys.executable, ["missing.py"], 1)
    refused(sys.executable, [__file__], 5000)
    refused(sys.executable, [__file__], 1, wdir="nowhere")
    refused(sys.executable, [__file__], 1, host="elsewhere")
    spawn("nested").Disconnect()
    spawn("init", 2).Disconnect()
    for _ in range(10):
        MPI.COMM_SELF.Spawn(
            "family.py", ["brief"], 1, MPI.Info.Create({"path": os.path.dirname(__file__)})
        ).Disconnect()
    idle = spawn("idle")
    spawn("brief").Disconnect()
    print("busy")
    await_file("go")
    idle.bcast(None, root=MPI.ROOT)
    idle.Disconnect()


if parent != MPI.COMM_NULL:
    be_spawned()
elif case == "life":
    lead_a_long_life()
elif case == "hosts":
    if world.rank == 0:
        spawn("where", 2, host="node1").Disconnect()
        spawn("where", 1).Disconnect()
        spawn("raises", 2).Disconnect()
    world.Barrier()
elif case == "not MPI":
    MPI.COMM_SELF.Spawn("true")
elif case == "pool":
    from mpi4py.futures import MPIPoolExecutor

    MPIPoolExecutor(1, python_exe="/no/python").submit(abs, 1).result()
elif case == "open pool":
    from mpi4py.futures import MPIPoolExecutor

    (pool := MPIPoolExecutor(1, main=False)).submit(abs, 1).result()
    pool.submit(time.sleep, 600)
    raise ValueError("bad parent")
elif case == "once":
    child = spawn(case)
    print(child.recv(source=0))
    child.Disconnect()
else:
    children = spawn(case, 2)
    children.recv(source=1)
