"""For the programs that try `dlaunch.device`."""

from dlaunch import DlaunchError


def refusal(function, *arguments):
    try:
        function(*arguments)
    except DlaunchError as error:
        return str(error)
    raise AssertionError(f"{arguments} was accepted")
