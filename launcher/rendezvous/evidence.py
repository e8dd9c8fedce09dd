"""An attempt's failures, in the order in which they most likely happened.

That is the order of arrival, with two exceptions. Both exist because an MPI may crash when a peer
vanishes, which looks like a failure of its own and is often reported first.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence

from dlaunch.launcher.failure.outcome import Failure

_CRASHES = (128 + signal.SIGSEGV, 128 + signal.SIGABRT)
_KILLED = 128 + signal.SIGKILL


class Evidence:
    def __init__(self, lost: Mapping[str, Failure], now: float) -> None:
        self._found: dict[tuple[str, int | None, bool], tuple[float, Failure]] = {}
        self.failed = False  # suspects alone are no failure
        for node_id, failure in lost.items():
            self.add(node_id, failure, now)

    def add(self, node_id: str, failure: Failure, when: float) -> None:
        """A lost node counts from its last word, not from the timeout."""
        key = node_id, failure.rank, failure.suspect
        self._found[key] = self._found.get(key, (when,))[0], failure
        self.failed = self.failed or not failure.suspect

    def failures(self) -> list[Failure]:
        return [failure for failure in self.in_order() if not failure.suspect]

    def in_order(self) -> list[Failure]:
        return _kill_before_crash(
            [failure for _, failure in sorted(self._found.values(), key=lambda x: x[0])]
        )


def is_crash(failure: Failure) -> bool:
    return failure.kind == "signal" and failure.exit_code in _CRASHES


def _kill_before_crash(failures: Sequence[Failure]) -> list[Failure]:
    """No peer's failure brings a SIGKILL about."""
    if not any(failure.kind in ("signal", "oom") and failure.exit_code == _KILLED for failure in failures):
        return list(failures)
    return sorted(failures, key=is_crash)
