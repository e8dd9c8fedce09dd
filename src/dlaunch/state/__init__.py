"""`dlaunch.State`: turns a script's values into the parts of a commit, and back."""

from dlaunch.state.state import State

__all__ = ["State"]
