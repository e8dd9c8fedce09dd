import os

from mpi4py import MPI

env, world = os.environ, MPI.COMM_WORLD
assert (world.rank, world.size) == (int(env["RANK"]), int(env["WORLD_SIZE"]))
hosts = world.gather(os.uname().nodename)
shares = world.gather(f"{env['SLURM_CPUS_ON_NODE']}/{env.get('CUDA_VISIBLE_DEVICES')}")
if world.rank == 0:
    print(f"job={env['TORCHELASTIC_RUN_ID']} slurm={env['SLURM_JOB_ID']} step={env.get('SLURM_STEP_ID')}")
    print(f"hosts={','.join(hosts)}; shares={' '.join(set(shares))};")
