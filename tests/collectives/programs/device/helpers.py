"""For the programs that try `dlaunch.device` with mocks of the frameworks."""

import sys
from unittest.mock import MagicMock

from dlaunch import DlaunchError


def refusal(function, *arguments):
    try:
        function(*arguments)
    except DlaunchError as error:
        return str(error)
    raise AssertionError(f"{arguments} was accepted")


def mock(name):
    return sys.modules.setdefault(name, MagicMock())
