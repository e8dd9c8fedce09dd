"""PMI-1, by which MPICH's family of MPIs asks a launcher for its peers."""
