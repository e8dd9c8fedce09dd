#!/bin/bash
# Trains for longer than the time limit: saves before it, goes back into the queue, and resumes.
# From the repository's root, with dlaunch on PATH:  sbatch scripts/examples/requeue.sbatch [--steps N]
#SBATCH --job-name=requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10
#SBATCH --requeue
#SBATCH --open-mode=append
# Warn this script 120 s before the limit. That must cover --grace and the writing of the state.
#SBATCH --signal=B:USR1@120

# On TERM, dlaunch stops the ranks, writes the last commit, and exits with 143.
warned=
trap 'warned=yes; kill -TERM $!' USR1
trap 'kill -TERM $!' TERM  # if this script ended first, Slurm would kill dlaunch

# A requeued job keeps its id, and so finds its state. The folder must be one that all nodes share.
state=state-$SLURM_JOB_ID
last_commit() { ls -d "$state"/step-* 2>/dev/null | tail -n 1; }
at_start=$(last_commit)
dlaunch --state-dir "$state" scripts/examples/ddp_state.py "$@" &
while kill -0 $! 2>/dev/null; do wait $!; done  # each trap cuts a wait short
wait $!
status=$?
[ $status = 143 ] || exit $status

requeue() { scontrol requeue Incomplete "$SLURM_JOB_ID"; }  # Incomplete: unless it was cancelled meanwhile
if scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[^N]'; then
    # Within a preemption's grace time. From 24.05 on, Slurm requeues such a job itself when it exits.
    scontrol --version | grep -q ' 2[0-3]\.' && requeue
elif [ -n "$warned" ]; then
    # Or it might requeue for ever. srun gives its nodes' highest status, so 143 may hide a failed write's 125.
    last=$(last_commit)
    written=$(ls "$last"/node-*.json 2>/dev/null | wc -l)
    if [ "$last" = "$at_start" ] || [ "$written" -lt "$SLURM_JOB_NUM_NODES" ]; then
        echo "not requeued: this run has not left a new commit of all its nodes in $state" >&2
        exit 125
    fi
    requeue
fi
exit $status
