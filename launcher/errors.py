"""Errors that end the command with a message and a fixed exit status."""

from dlaunch.store.errors import DlaunchError

EXIT_USAGE = 2
EXIT_TIMEOUT = 124
EXIT_LAUNCHER = 125


class RequestError(DlaunchError):
    """The command line, or a file that it names, is wrong. The message says how to mend it."""
