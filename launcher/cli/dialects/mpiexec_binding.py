"""What mpiexec's flags for binding ranks to cores come to."""

from __future__ import annotations

import re
from dataclasses import replace

from dlaunch.launcher.cli.dialects.translation import ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.request import LaunchRequest

# The values of --bind-to, in any launcher's words, that are one of ours; and then those that come near one.
_SAME = {
    **dict.fromkeys(("none", "no", "board", "machine"), "none"),
    **dict.fromkeys(("numa", "ldoms", "gpu"), "numa"),
    **dict.fromkeys(("core", "cores"), "cores"),
}
_NEAREST = {
    **dict.fromkeys(("socket", "sockets", "package"), "numa"),
    **dict.fromkeys(("hwthread", "threads", "rr", "l1cache", "l2cache", "l3cache"), "cores"),
}
_AS_WE_DO = {"overload-allowed", "if-supported"}
_COUNT = "[1-9][0-9]{0,5}"
_CORES_PER_RANK = re.compile(f"pe=({_COUNT})")


def counts_cores(modifier: str) -> bool:
    """Of --map-by."""
    return bool(_CORES_PER_RANK.fullmatch(modifier))


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    """A value that has no meaning here is noted, since the job computes the same without it."""
    request = replace(request, report_bindings="report-bindings" in flags)
    is_chosen = "bind" in translation.typed
    if given := flags.get("bind-to"):
        request, is_chosen = _bind_to(request, given, translation), True
    for given, count in _cores_per_rank(flags, translation):
        if is_chosen and request.bind != "cores":
            translation.unsupported(given, "a number of cores for each rank goes with --bind-to core")
        else:
            request = replace(translation.set(request, "bind", given, "cores"), cores_per_rank=count)
    return request


def _bind_to(request: LaunchRequest, given: ForeignArg, translation: Translation) -> LaunchRequest:
    unit, *modifiers = re.split("[:,]", given.value.lower())
    if not (mode := _SAME.get(unit) or _NEAREST.get(unit)):
        translation.unsupported(ForeignArg(str(given), ""), "use none, numa or core")
        return request
    if unit in _NEAREST:
        translation.approximated(given, f"--bind {mode}")
    elif mode == request.bind == "none":
        translation.unneeded(given, "dlaunch binds no rank unless it is asked to")
    for modifier in modifiers:
        if modifier == "report":
            request = replace(request, report_bindings=True)
        elif unit == "core" and re.fullmatch(_COUNT, modifier):  # Hydra's
            request = replace(request, cores_per_rank=int(modifier))
        elif modifier not in _AS_WE_DO:
            translation.unsupported(ForeignArg(f"the last part of {given}", ""), f"it binds as --bind {mode}")
    return translation.set(request, "bind", given, mode)


def _cores_per_rank(flags: ForeignArgs, translation: Translation) -> list[tuple[ForeignArg, int]]:
    found = []
    if (given := flags.get("cpus-per-proc")) and re.fullmatch(_COUNT, given.value):
        found.append((given, int(given.value)))
    elif given:
        translation.unsupported(given, "it takes a number of cores")
    for modifier in re.split("[:,]", flags["map-by"].value.lower()) if "map-by" in flags else ():
        if match := _CORES_PER_RANK.fullmatch(modifier):
            found.append((ForeignArg(f"{flags['map-by'].source} {modifier.upper()}", ""), int(match[1])))
    return found
