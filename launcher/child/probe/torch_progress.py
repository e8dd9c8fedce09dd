"""What torch knows of this rank's collectives: its groups' counters, and its flight recorder."""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..channel import Message

_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")  # gloo's and NCCL's


def entered() -> tuple[int, bool]:
    """How many collectives torch has entered, and whether any group runs them on a device."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    count, on_device = 0, False
    # Not the back end that the script named: it may have named none, and torch has chosen for each device.
    for group, backends in dict(getattr(world, "pg_backend_config", {})).items():
        on_device |= "ccl" in str(backends)
        try:
            count += group._get_sequence_number_for_group()
        except Exception:  # a back end that does not count
            continue
    return count, on_device


def may_be_under_way() -> bool:
    """False only if torch has entered no collective, or has recorded the end of each group's last."""
    count, on_device = entered()
    if not count or on_device:
        return bool(count)
    groups = [group for dump in _dumps(calls=False) for group in dump.get("pg_status", {}).values()]
    return not groups or any(
        int(group["last_completed_collective"]) < int(group["last_enqueued_collective"]) for group in groups
    )


def unfinished_call() -> Message | None:
    """The oldest. This reads the whole record, which takes some tens of milliseconds."""
    torch, stand_in = vars(sys.modules["torch"]), _UnloadedInductor()
    torch.setdefault("_inductor", stand_in)
    try:
        entries = [
            entry for dump in _dumps(calls=True) for entry in dump.get("entries", ()) if not entry["retired"]
        ]
        return _describe(min(entries, key=lambda entry: entry["time_created_ns"])) if entries else None
    except Exception:  # the record is private to torch, and its form may change
        return None
    finally:
        if torch["_inductor"] is stand_in:
            del torch["_inductor"]


class _UnloadedInductor:
    """To name a call's frames torch looks into `torch._inductor`, and would spend seconds importing it."""

    def __init__(self) -> None:
        self._reader = _thread.get_ident()

    def __getattr__(self, name: str) -> Any:
        if _thread.get_ident() == self._reader:
            raise AttributeError(name)
        return getattr(__import__("torch._inductor", fromlist=[name]), name)


def _describe(entry: dict[str, Any]) -> Message:
    inputs = [
        f"{dtype}{list(size)}"
        for dtype, size in zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    ]
    number, group = entry["collective_seq_id"], entry["process_group"][0]
    return {
        "name": entry["profiling_name"].rpartition(":")[2],
        "terms": f"({', '.join(inputs[:3])}), call {number} of group {group}",
        "stack": [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())],
    }


def _dumps(*, calls: bool) -> list[dict[str, Any]]:
    native = sys.modules.get("torch._C._distributed_c10d")
    dumps = [getattr(native, name) for name in _DUMPS if hasattr(native, name)]
    return [sys.modules["pickle"].loads(dump(calls, calls, True)) for dump in dumps]
