"""`dlaunch logs`: reads a job's output from its files, its nodes or its record, and prints it."""
