"""PMIx, by which Open MPI asks a launcher for its peers.

    rank ──► agent (service.py, client.py) ──► PMIx host (child/pmix/), which runs the rank's own libpmix

Which MPI a rank will load cannot be foreseen, so every rank is told of a port of the agent's (manager.py).
The rest is imported and started only when one calls there.
"""
