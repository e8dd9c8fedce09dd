"""Finds the hosts that spoil an all-reduce across hosts. It runs nothing itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.health.findings import Check

NAME = "all-reduce-across"
_FRESH_PAIRINGS = 3
_FIXES = {
    "wrong": "Take this host out of jobs. Test its memory, devices and network; reinstall its libraries.",
    "error": "Check this host's firewall, and its UCX_*, FI_* and NCCL_* settings; compare its libraries.",
}


@dataclass(frozen=True)
class Trial:
    """How one all-reduce went, as one host saw it."""

    state: Literal["ok", "wrong", "error", "skip"]
    detail: str
    is_late: bool = False  # the error is only that it did not end in time


# Runs an all-reduce in each group, all at once. A host that fell silent has no result.
Run = Callable[[list[list[str]]], Mapping[str, Trial]]


def well_connected(hosts: Sequence[str], broken: Collection[tuple[str, str]]) -> list[str]:
    """Leave hosts out, those with the most broken links first, until no such link joins two of the rest."""
    kept = list(hosts)
    while ends := Counter(end for pair in broken if set(pair) <= set(kept) for end in pair):
        kept.remove(max(reversed(kept), key=lambda host: ends[host]))
    return kept


def check_sums(hosts: list[str], run: Run) -> list[Check]:
    """One host's wrong share spoils everyone's sum. So after a failure, a pair that works clears both."""
    whole = run([hosts])
    states = {trial.state for trial in whole.values()}
    if len(whole) == len(hosts) and states <= {"ok", "skip"}:
        return [
            Check(NAME, host, "ok" if trial.state == "ok" else "skip", trial.detail)
            for host, trial in whole.items()
        ]
    cleared, failed = _try_pairs(list(whole), run) if len(hosts) > 2 else ({}, {})
    explained = len(whole) < len(hosts) and not failed  # by a host that fell silent
    if not explained and not (cleared and failed):  # the pairs tell nobody apart: go by who saw it
        worst = "wrong" if "wrong" in states else "error"
        failed = {host: trial for host, trial in whole.items() if trial.state == worst}
    checks = []
    for host in whole:
        if trial := failed.get(host):
            checks.append(Check(NAME, host, "fail", trial.detail, _FIXES.get(trial.state, _FIXES["error"])))
        elif host in cleared:
            checks.append(Check(NAME, host, "ok", f"right sums with {cleared[host]}"))
        else:
            checks.append(Check(NAME, host, "skip", "another host spoilt it"))
    return checks


def _try_pairs(hosts: list[str], run: Run) -> tuple[dict[str, str], dict[str, Trial]]:
    """Each cleared host with its partner, and each other with how it failed."""
    cleared: dict[str, str] = {}
    failed: dict[str, Trial] = {}
    silent: set[str] = set()

    def attempt(pairs: list[list[str]]) -> None:
        results = run(pairs) if pairs else {}
        silent.update(host for pair in pairs for host in pair if host not in results)
        for pair in filter(silent.isdisjoint, pairs):
            worst = max(
                (results[host] for host in pair), key=lambda t: (t.state == "wrong", t.state == "error")
            )
            for host, partner in (pair, pair[::-1]):
                if worst.state in ("ok", "skip"):
                    cleared.setdefault(host, partner)
                else:
                    failed[host] = Trial(worst.state, f"paired with {partner}: {worst.detail}")

    for turn in range(min(_FRESH_PAIRINGS, len(hosts))):
        if not cleared:
            ring = [host for host in hosts[turn:] + hosts[:turn] if host not in silent]
            attempt([list(pair) for pair in zip(ring[::2], ring[1::2], strict=False)])
    suspects = [host for host in hosts if host not in cleared]
    while suspects and (sound := [host for host in cleared if host not in silent]):
        attempt([list(pair) for pair in zip(suspects, sound, strict=False) if pair[0] not in silent])
        suspects = suspects[len(sound) :]
    return cleared, {host: trial for host, trial in failed.items() if host not in {*cleared, *silent}}
