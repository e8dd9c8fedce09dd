"""`dlaunch.launch`: call a function on the ranks of a job on this machine.

    caller ──► supervisor (the job's agent) ──► guardian ──► ranks

The agent owns signals and standard streams, so it gets a process of its own. Pickles pass between the
caller and the ranks as files in a folder that only the user can enter.
"""
