"""What torchrun's flags and PET_ variables mean here."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from dlaunch.launcher.cli.dialects import NPROC_KINDS, torchrun_rdzv
from dlaunch.launcher.cli.dialects.translation import ForeignArg, Translation
from dlaunch.launcher.config.output import OutputConfig

# We have these too, under the same names. They do not by themselves bring on torchrun's habits.
_OURS_TOO = ("nnodes", "node_rank", "max_restarts", "log_dir")
_SWITCHES = ("module", "no_python")
_UNNEEDED = {
    "monitor_interval": "dlaunch hears of a rank's exit at once",
    "start_method": "--preload decides whether ranks are forked or start afresh",
    "local_addr": "each node gives the others the address by which it reaches the store",
    "run_path": "the script runs as __main__ in any case",
    "use_env": "the ranks always find LOCAL_RANK in their environment",
    "signals_to_handle": "TERM, INT, HUP and QUIT stop the job, and USR1 and USR2 are passed to the ranks",
}
_UNSUPPORTED = {
    "event_log_handler": "--report FILE writes how the job ended, and `dlaunch status --json` how it stands",
    "logs_specs": "use --log-dir, --redirects and --tee",
    "numa_binding": "call os.sched_setaffinity in the script, or start it through numactl with --no-python",
}


def translate(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    for name in flags.keys() & _SWITCHES:
        job.set(name, flags[name], True)
    # A pod's variables describe the whole job, of which a standalone launch is no part.
    alone = "standalone" in flags and flags["standalone"].typed
    for name in _OURS_TOO:
        if (given := flags.get(name)) and (given.typed or not alone or name not in ("nnodes", "node_rank")):
            job.set(name, given, given.value)
    if all(given.typed and name in (*_OURS_TOO, *_SWITCHES) for name, given in flags.items()):
        return
    job.habits.update(error_files=True, omp_threads=1)
    _count_ranks(job, flags.get("nproc_per_node"))
    torchrun_rdzv.translate(job, flags)
    _choose_program(job, flags)
    _route_output(job, flags)
    grace = ForeignArg(
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", job.env.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", ""), False
    )
    if "shutdown_timeout" in flags or grace.value:
        grace = flags.get("shutdown_timeout", grace)
        job.set("grace", grace, grace.value)
    for name, given in flags.items():
        if name in _UNNEEDED:
            job.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            job.unsupported(given, _UNSUPPORTED[name])
        elif name == "virtual_local_rank":
            given.refuse("leave it out, and have the script choose its device by LOCAL_RANK")


def _count_ranks(job: Translation, given: ForeignArg | None) -> None:
    if given is None:
        if not job.is_set("nproc") and not job.lists_hosts:
            job.values["nproc"] = 1
    elif given.value not in ("auto", *NPROC_KINDS):
        if not given.value.isdecimal():
            given.reject("a number of ranks, or auto, cpu, gpu or xpu")
        job.set("nproc", given, given.number(1))
    elif job.set("nproc", given, None):
        job.habits["rank_per_cpu"] = given.value in ("auto", "cpu")
        if given.value != "auto" and job.values["device"] != "auto":
            job.set("device", given, given.value)
        elif given.value != "auto":
            job.values["device"] = given.value


def _choose_program(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    if "run_path" in flags:  # it overrules both
        job.values["no_python"] = job.values["module"] = False
    elif not job.values["no_python"] and (python := job.env.get("PYTHON_EXEC")):
        job.set("python", ForeignArg("PYTHON_EXEC", python, typed=False), python)


def _route_output(job: Translation, flags: Mapping[str, ForeignArg]) -> None:
    attempt = "${job_id}_${run}_${node_rank}/attempt_${attempt}/"
    habits: dict[str, Any] = {
        "prefixed": {},
        "prefix": "[${role_name}${local_rank}]:",
        "log_path": attempt + "${local_rank}/${stream}.log",
        "excerpt_path": attempt + "filtered_${stream}.log",
    }
    if role := flags.get("role"):
        job.habits["role"] = role.value
    if template := job.env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"):
        habits["prefix"] = template
    for name in flags.keys() & {"redirects", "tee"}:
        habits["prefixed" if name == "tee" else "hidden"] = _streams(flags[name])
    if (given := flags.get("local_ranks_filter")) and given.value:
        if not re.fullmatch(r"[0-9]{1,9}( *, *[0-9]{1,9})*", given.value):
            given.reject("local ranks, such as 0 or 0,1")
        habits["shown_ranks"] = tuple(int(rank) for rank in given.value.split(","))
    for stream, bit in (("stdout", 1), ("stderr", 2)):
        if (given := flags.get(f"duplicate_{stream}_filters")) and given.value:
            texts = given.value.replace(",,", "\0").split(",")
            habits[f"{stream}_excerpts"] = tuple(text.replace("\0", ",") for text in texts)
            if not any(streams & bit for streams in habits["prefixed"].values()):
                job.unneeded(given, f"it picks from the lines of --tee, and no {stream} is teed")
    keeps_logs = any(any(habits.get(name, {}).values()) for name in ("hidden", "prefixed"))
    job.habits["output"] = OutputConfig(**habits)
    if job.values["log_dir"] == os.devnull:
        job.values["log_dir"] = None
    elif keeps_logs and not job.values["log_dir"] and not job.values.get("dry_run"):
        import tempfile

        job.values["log_dir"] = tempfile.mkdtemp(prefix="dlaunch-logs-")
        job.notes.append(f"the ranks' logs go to {job.values['log_dir']}; --log-dir chooses the folder")


def _streams(given: ForeignArg) -> dict[str, int]:
    """By local rank, or under "" for all: 1 is stdout, 2 is stderr and 3 is both."""
    text = given.value.replace(" ", "")
    if not re.fullmatch(r"[0-3]|[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        given.reject("0 (neither), 1 (stdout), 2 (stderr) or 3 (both); or one for each local rank: 0:1,1:3")
    pairs = (pair.rpartition(":") for pair in text.split(","))
    return {rank and str(int(rank)): int(streams) for rank, _, streams in pairs}
