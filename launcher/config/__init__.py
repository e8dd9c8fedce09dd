"""What to launch: the request as the user made it, and the job that it becomes on one node."""

# Each subcommand's line in `dlaunch --help`. A script that cannot be found may be a slip for one of them.
SUBCOMMANDS = {
    "run": "Start a job. This is the default, so the word may be left out.",
    "health-check": "Name the bad node, link or setting, with the fix.",
    "status": "Show a job's ranks, or how it ended.",
    "list": "List recent jobs, with their command lines and how they ended.",
    "logs": "Print or follow a job's output.",
    "stacks": "Print where a running job's ranks are now.",
    "debug": "Attach to a rank that waits at a debugger's prompt.",
    "profile": "Sample a running job's ranks, and write a flame graph.",
    "restart": "Start a running job's ranks again, with the code as it is now.",
    "stop": "End a running job gracefully.",
    "store": "`dlaunch store serve` runs the TCP store by itself.",
}
