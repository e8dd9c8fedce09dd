"""Ranks spawn two programs and merge with them. The first and the last rank meet through a published name."""

import os
import sys

from mpi4py import MPI

world, parent = MPI.COMM_WORLD, MPI.Comm.Get_parent()


def show(*words):
    sys.stdout.write(f"result: {' '.join(map(str, words))}\n")
    sys.stdout.flush()


def error_of(call, *arguments):
    try:
        call(*arguments)
    except MPI.Exception as error:
        return {MPI.ERR_NAME: "name", MPI.ERR_SERVICE: "service"}[error.Get_error_class()]
    return "none"


def meet_by_name():
    if world.rank == 0:
        port = MPI.Open_port()
        MPI.Publish_name("ocean", port)
        show("published twice:", error_of(MPI.Publish_name, "ocean", port))
    world.Barrier()
    if world.rank == 0:
        link = MPI.COMM_SELF.Accept(port)
        show("accepted", link.recv(source=0))
        MPI.Unpublish_name("ocean", port)
        show("gone:", error_of(MPI.Lookup_name, "ocean"), error_of(MPI.Unpublish_name, "ocean", port))
        link.Disconnect()
    elif world.rank == world.size - 1:
        link = MPI.COMM_SELF.Connect(MPI.Lookup_name("ocean"))
        link.send(os.uname().nodename, dest=0)
        link.Disconnect()


attributes = world.Get_attr(MPI.APPNUM), world.Get_attr(MPI.UNIVERSE_SIZE)
if parent == MPI.COMM_NULL:
    meet_by_name()
    info = MPI.Info.Create({"wdir": "there"})
    arguments = [[__file__, "a b", "c=é"], [__file__]]
    family = world.Spawn_multiple([sys.executable] * 2, arguments, [1, 2], [info, MPI.INFO_NULL])
else:
    family = parent
merged = family.Merge(family == parent)
is_there, hosts = os.path.basename(os.getcwd()) == "there", sorted(world.allgather(os.uname().nodename))
show(merged.rank, world.rank, *attributes, is_there, *hosts, sys.argv[1:], merged.allreduce(merged.rank))
merged.Free()
family.Disconnect()
