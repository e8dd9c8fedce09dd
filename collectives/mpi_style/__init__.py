"""`MPICommunicator`, with the names and the arguments of mpi4py's calls."""
