"""A device's name."""

from __future__ import annotations

import re

from dlaunch.collectives.errors import UsageError


class Device(str):
    """`cpu`, `gpu:1` or `xpu:0`. It is that string, so it goes wherever a framework takes one."""

    kind: str
    index: int  # type: ignore[assignment]  # among the visible devices; 0 for the CPU

    def __new__(cls, name: str, index: int | None = None) -> Device:
        """`Device("gpu:1")` or `Device("gpu", 1)`. torch's `cuda:1` is `gpu:1`."""
        text = str(name) if index is None or name == "cpu" else f"{name}:{index}"
        match = re.fullmatch(r"cpu|(gpu|cuda|xpu):([0-9]{1,9})", text)
        if not match:
            raise UsageError(f"expected a device such as 'cpu', 'gpu:1' or 'xpu:0', not {text!r}")
        kind, number = (match[1] or "cpu").replace("cuda", "gpu"), int(match[2] or 0)
        device = super().__new__(cls, kind if kind == "cpu" else f"{kind}:{number}")
        device.kind, device.index = kind, number
        return device


CPU = Device("cpu")
