"""`--sync`: every host runs the job from a snapshot of the working folder.

launcher:  listing ──► archive ──► sender ══ tar, in the node's ssh connection ══╗
host:      job_folder ◄── cache ◄── receiver ◄═══════════════════════════════════╝
"""
