"""Snapshots for programs: `dlaunch status --json`. Within a version, fields are only ever added."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dlaunch.launcher.control.snapshot import Snapshot

VERSION = 1
_RANK_FIELDS = (
    *("rank", "host", "pid", "state", "status", "cpu_percent", "memory"),
    *("collective", "waited", "collectives", "idle"),
)


def document(job: Snapshot | None, others: Sequence[Snapshot]) -> dict[str, Any]:
    return {"version": VERSION, "job": job and _job(job), "others": [_job(other) for other in others]}


def _job(job: Snapshot) -> dict[str, Any]:
    nodes = [
        (node.host, job.is_live, node.activity, [rank.rank for rank in node.ranks]) for node in job.nodes
    ]
    nodes += [(node.host, False, "", list(node.ranks)) for node in job.silent]
    return {
        "job_id": job.job_id,
        "state": job.state,
        "live": job.is_live,
        "age": job.age,
        "elapsed": job.elapsed,
        "problem": job.problem,
        "store": job.store,
        "program": job.program,
        "attempts": job.attempt + 1 if job.nodes else None,
        "exit_code": job.exit_code,
        "verdict": job.verdict,
        "nodes": [dict(zip(("host", "answered", "activity", "ranks"), node, strict=True)) for node in nodes],
        "ranks": [{name: getattr(rank, name) for name in _RANK_FIELDS} for rank in job.ranks],
        "output": {str(rank): lines for rank, lines in sorted(job.output.items())},
        "notes": [{"age": age, "text": text} for age, text in job.notes],
    }
