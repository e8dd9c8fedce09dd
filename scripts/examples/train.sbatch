#!/bin/bash
# From the repository's root, with dlaunch on PATH:  sbatch scripts/examples/train.sbatch [--steps N]
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=10

# dlaunch starts its own step, with a rank for each task. On GPUs, add --gpus-per-node above.
exec dlaunch scripts/train.py "$@"
