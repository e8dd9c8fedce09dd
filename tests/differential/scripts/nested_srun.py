"""Takes its rank from Slurm. Rank 0 also starts steps of its own."""

import os
import subprocess

if os.environ["SLURM_PROCID"] == "0":
    for options in ([], ["-N1", "-n1"]):
        step = subprocess.run(["srun", "--overlap", *options, "hostname"], stdout=subprocess.PIPE, check=True)
        print("result:", *options, *sorted(step.stdout.decode().split()))
