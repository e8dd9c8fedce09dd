"""What a plan means for one node: the order that it gets, and the verdict on an attempt."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.outcome import Failure, Outcome, find_cause
from dlaunch.launcher.rendezvous.messages import Assignment, Order
from dlaunch.launcher.rendezvous.state import JobState


def order_for(
    plan: JobState, leader: str, place: Assignment | None, started: bool, join_status: str
) -> Order:
    """`started` says that the node has been heard from in this attempt."""
    header = (plan.epoch, leader, plan.run, plan.attempt)
    if plan.phase == "done":
        return Order("done", *header, outcome=plan.outcome)
    if plan.phase == "gather":
        return Order("wait", *header, join_status=join_status, previous=plan.outcome)
    if place is None:
        text = f"the job runs on {formatting.count(len(plan.slots), 'node')}; this one stands by"
        return Order("wait", *header, join_status=text)
    if plan.phase == "halt":
        return Order("halt", *header, halt=plan.halt)
    if started:
        return Order("run", *header)
    return Order("run", *header, assignment=place, previous=plan.outcome, notes=plan.notes)


def verdict(plan: JobState, failures: Sequence[Failure]) -> Outcome:
    cause = find_cause(failures)
    counted = [failure for failure in failures if failure is cause or not failure.suspect]
    failed = {failure.rank for failure in counted if failure.rank is not None}
    living = sum(place.nproc for place in plan.slots if place.id not in plan.lost)
    victims = [rank for rank in failed if rank != cause.rank]
    return dataclasses.replace(
        plan.ending(cause),
        victims=formatting.ranks(victims) if victims else "",
        stopped=max(0, living - len(failed)),
    )
