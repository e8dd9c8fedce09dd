import dlaunch

# isort: split
import scenarios

comm = dlaunch.init()
scenarios.run(comm, comm.rank)
