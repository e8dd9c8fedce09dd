"""The outcomes as text and as an exit status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from accelerator_checks.machine import FRAMEWORKS, Machine
from accelerator_checks.run import FAILED, INTERRUPTED, LEFT_OUT, NO_TIME, NOT_RUN, PASSED, Outcome


def exit_status(outcomes: Sequence[Outcome]) -> int:
    return int(bool(_shortcoming(outcomes)))


def render(machine: Machine, outcomes: Sequence[Outcome]) -> str:
    width = max(len(outcome.check.title) for outcome in outcomes)
    lines = [f"{'Check':{width}} | Result  | Seen, or why", f"{'-' * width}-|---------|---"]
    for outcome in outcomes:
        where = f"; see {outcome.output}" if outcome.result == FAILED else ""
        lines.append(f"{outcome.check.title:{width}} | {outcome.result:7} | {_cell(outcome.text)}{where}")
    parts = [outcome.figures for outcome in outcomes if outcome.figures]
    if machine.devices and (passed := [outcome for outcome in outcomes if outcome.result == PASSED]):
        rows = [_docs_row(machine, outcome) for outcome in passed]
        parts.append("\n".join(['For "What has run on hardware", in docs/reference/devices.md:', *rows]))
    counts = Counter(outcome.result for outcome in outcomes)
    tally = ", ".join(f"{counts[result]} {result}" for result in (PASSED, FAILED, NOT_RUN))
    summary = f"{machine}: {tally}. {_shortcoming(outcomes)}".strip()
    return "\n\n".join(["", *parts, "\n".join(lines), summary])[1:]


def _shortcoming(outcomes: Sequence[Outcome]) -> str:
    if any(outcome.result == FAILED for outcome in outcomes):
        return "The machine is not proven."
    if any(outcome.text == NO_TIME for outcome in outcomes):
        return "Run the rest with --only, or raise --timeout."
    if any(outcome.text == INTERRUPTED for outcome in outcomes):
        return "The run was interrupted."
    ran = [outcome.check for outcome in outcomes if outcome.result == PASSED]
    asked = [outcome.check for outcome in outcomes if outcome.text != LEFT_OUT]
    if not ran or (any(check.framework for check in asked) and not any(check.framework for check in ran)):
        return "That proves too little: the table says what is lacking."
    return ""


def _docs_row(machine: Machine, outcome: Outcome) -> str:
    setting = [machine.describe(outcome.ranks)]
    if framework := machine.frameworks.get(name := outcome.check.framework):
        setting += [framework.library] * (outcome.ranks > 1) + [f"{FRAMEWORKS[name]} {framework.version}"]
    rest = "" if min(outcome.ranks, len(machine.devices)) > 1 else "Several devices"
    seen = f"{', '.join(filter(None, setting))}: {outcome.text}"
    return f"{outcome.check.title} | {_cell(seen)} | {rest}".rstrip()


def _cell(text: str) -> str:
    return text.replace("|", "\\|")
