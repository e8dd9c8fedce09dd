"""Slurm. Start with placement.py. Every launch imports srun.py, so that one stays light."""
