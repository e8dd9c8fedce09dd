"""Why a command could not do as asked, and the exit status that says so."""

from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.store.errors import DlaunchError

EXIT_NO_JOB = 1


class ControlError(DlaunchError):
    exit_code = EXIT_LAUNCHER


class NoSuchJob(ControlError):
    """No job has that id, or it is not running."""

    exit_code = EXIT_NO_JOB


class OutOfReach(ControlError):
    """The job may be running, but cannot be asked from here."""
