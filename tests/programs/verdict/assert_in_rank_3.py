import dlaunch

comm = dlaunch.init()
assert comm.rank != 3, "bad batch"
comm.barrier()
