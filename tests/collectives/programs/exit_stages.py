"""Registers its exit actions in the worst order. One of them fails."""

from functools import partial

from dlaunch.collectives.shutdown import ExitStage, at_exit

work = partial(print, "work")
at_exit(ExitStage.WORK, work)
at_exit(ExitStage.WORK, work)
at_exit(ExitStage.WORK, lambda: 1 / 0)
at_exit(ExitStage.MPI, partial(print, "mpi"))
at_exit(ExitStage.PMI, partial(print, "pmi"))
