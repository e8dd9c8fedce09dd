"""`--json`. Fields may be added to version 1; none may change."""

from __future__ import annotations

import json
from dataclasses import asdict

from dlaunch.launcher.health.findings import Findings


def as_json(findings: Findings) -> str:
    return json.dumps(
        {
            "version": 1,
            "status": findings.status,
            "bad_nodes": findings.bad_nodes,
            "bad_links": findings.bad_links,
            "slow_nodes": findings.slow_nodes,
            "slow_links": findings.slow_links,
            "checks": [asdict(check) for check in findings.checks],
            "hosts": findings.hosts,
            "links": [asdict(link) for link in findings.links],
            "seconds": round(findings.seconds, 3),
        }
    )
