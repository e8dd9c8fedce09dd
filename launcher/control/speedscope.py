"""A recording in the file format of speedscope, with one profile for each process."""

from __future__ import annotations

import json

from dlaunch.launcher.control.profile import Recording
from dlaunch.launcher.failure.views import Frame


def render(recording: Recording) -> str:
    numbers: dict[Frame, int] = {}
    profiles = [
        {
            "type": "sampled",
            "name": f"{recording.names.describe(rank)}, {process}",
            "unit": "microseconds",
            "startValue": 0,
            "endValue": stacks.total(),
            "samples": [[numbers.setdefault(frame, len(numbers)) for frame in stack] for stack in stacks],
            "weights": list(stacks.values()),
        }
        for rank, process, stacks in recording.in_order()
    ]
    frames = [{"name": frame.function, "file": frame.file, "line": frame.line} for frame in numbers]
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": recording.title,
        "exporter": "dlaunch",
        "shared": {"frames": frames},
        "profiles": profiles,
    }
    return json.dumps(document, separators=(",", ":")) + "\n"
