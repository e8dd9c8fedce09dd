"""MPI's dynamic processes: the worlds that ranks spawn, and the names by which worlds find each other."""
