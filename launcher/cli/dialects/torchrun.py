"""What torchrun's flags and PET_ variables mean here."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from dlaunch.launcher.cli.dialects import NPROC_KINDS, torchrun_rdzv
from dlaunch.launcher.cli.dialects.translation import Dialect, Flag, ForeignArg, ForeignArgs, Translation
from dlaunch.launcher.config.output import OutputConfig, Streams
from dlaunch.launcher.config.request import LaunchRequest

_WITH_VALUE = (
    *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "max_restarts", "shutdown_timeout"),
    *("monitor_interval", "start_method", "event_log_handler", "role", "numa_binding", "signals_to_handle"),
    *("log_dir", "logs_specs", "local_ranks_filter", "duplicate_stdout_filters", "duplicate_stderr_filters"),
)
# --use-env is of torch.distributed.launch, whose command lines are otherwise torchrun's.
_WITHOUT_VALUE = ("standalone", "module", "no_python", "run_path", "virtual_local_rank", "use_env")
# We have these too, under the same names. They do not by themselves bring on torchrun's conventions.
_OURS_TOO = ("nnodes", "node_rank", "max_restarts", "log_dir")
_SWITCHES = ("module", "no_python")
_UNNEEDED = {
    "monitor_interval": "dlaunch hears of a rank's exit at once",
    "start_method": "--preload decides whether ranks are forked or start afresh",
    "local_addr": "each node gives the others the address by which it reaches the store",
    "run_path": "the script runs as __main__ in any case",
    "signals_to_handle": "TERM, INT, HUP and QUIT stop the job, and USR1 and USR2 are passed to the ranks",
}
_UNSUPPORTED = {
    "event_log_handler": "--report FILE writes how the job ended, and `dlaunch status --json` how it stands",
    "logs_specs": "use --log-dir, --redirects and --tee",
}
_BINDINGS = {"node": "numa", "socket": "numa", "exclusive": "cores", "core-complex": "cores"}
_ATTEMPT_FOLDER = "${job_id}_${run}_${node_rank}/attempt_${attempt}"
_PREFIX = "[${role_name}${local_rank}]:"


def translate(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    for name in flags.keys() & _SWITCHES:
        request = translation.set(request, name, flags[name], True)
    # A pod's variables describe the whole job, of which a standalone launch is no part.
    alone = "standalone" in flags and flags["standalone"].typed
    for name in _OURS_TOO:
        if (given := flags.get(name)) and (given.typed or not alone or name not in ("nnodes", "node_rank")):
            request = translation.set(request, name, given, given.value)
    if all(given.typed and name in (*_OURS_TOO, *_SWITCHES) for name, given in flags.items()):
        return request
    request = replace(request, error_files=True, omp_threads=1)
    request = _count_ranks(request, flags.get("nproc_per_node"), translation)
    request = torchrun_rdzv.translate(request, flags, translation)
    request = _choose_program(request, flags, translation)
    if role := flags.get("role"):
        request = replace(request, role=role.value)
    request = _choose_log_dir(replace(request, output=_output(flags, translation)), translation)
    grace = ForeignArg(
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", ""), False
    )
    if "shutdown_timeout" in flags or grace.value:
        grace = flags.get("shutdown_timeout", grace)
        request = translation.set(request, "grace", grace, grace.value)
    for name, given in flags.items():
        if name in _UNNEEDED:
            translation.unneeded(given, _UNNEEDED[name])
        elif name in _UNSUPPORTED:
            translation.unsupported(given, _UNSUPPORTED[name])
        elif name == "numa_binding":
            request = _bind(request, given, translation)
        elif name == "use_env":
            request = translation.withhold_local_rank(request, given)
            if not request.pass_local_rank:
                translation.unneeded(given, "the ranks always find LOCAL_RANK in their environment")
        elif name == "virtual_local_rank":
            given.refuse("leave it out, and have the script choose its device by LOCAL_RANK")
    return request


def _bind(request: LaunchRequest, given: ForeignArg, translation: Translation) -> LaunchRequest:
    if not (mode := _BINDINGS.get(given.value)):
        translation.unsupported(given, f"{given.value!r} is none of {', '.join(_BINDINGS)}")
        return request
    if given.value in ("socket", "core-complex") and not translation.is_outranked("bind", given):
        translation.approximated(given, f"--bind {mode}")
    return translation.set(request, "bind", given, mode)


def _count_ranks(request: LaunchRequest, given: ForeignArg | None, translation: Translation) -> LaunchRequest:
    if given is None:
        if not translation.is_set("nproc") and not request.lists_hosts:
            request = replace(request, nproc=1)
    elif given.value not in ("auto", *NPROC_KINDS):
        if not given.value.isdecimal():
            given.reject("a number of ranks, or auto, cpu, gpu or xpu")
        request = translation.set(request, "nproc", given, given.number(1))
    elif not translation.is_outranked("nproc", given):
        request = translation.set(request, "nproc", given, None)
        request = replace(request, rank_per_cpu=given.value in ("auto", "cpu"))
        if given.value != "auto" and request.device != "auto":
            request = translation.set(request, "device", given, given.value)
        elif given.value != "auto":
            request = replace(request, device=given.value)
    return request


def _choose_program(request: LaunchRequest, flags: ForeignArgs, translation: Translation) -> LaunchRequest:
    if "run_path" in flags:  # it overrules both
        request = replace(request, no_python=False, module=False)
    elif not request.no_python and (python := os.environ.get("PYTHON_EXEC")):
        request = translation.set(request, "python", ForeignArg("PYTHON_EXEC", python, typed=False), python)
    return request


def _output(flags: ForeignArgs, translation: Translation) -> OutputConfig:
    redirects, tee = (_streams(flags[name]) if name in flags else {} for name in ("redirects", "tee"))
    shown_ranks = None
    if (given := flags.get("local_ranks_filter")) and given.value:
        if not re.fullmatch(r"[0-9]{1,9}( *, *[0-9]{1,9})*", given.value):
            given.reject("local ranks, such as 0 or 0,1")
        shown_ranks = tuple(map(int, given.value.split(",")))

    def excerpts(stream: str, bit: int) -> tuple[str, ...]:
        if not (given := flags.get(f"duplicate_{stream}_filters")) or not given.value:
            return ()
        if not any(streams & bit for streams in tee.values()):
            translation.unneeded(given, f"it picks from the lines of --tee, and no {stream} is teed")
        return tuple(text.replace("\0", ",") for text in given.value.replace(",,", "\0").split(","))

    return OutputConfig(
        shown_ranks,
        prefixed=tee,
        hidden=redirects,
        prefix=os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or _PREFIX,
        log_path=_ATTEMPT_FOLDER + "/${local_rank}/${stream}.log",
        excerpt_path=_ATTEMPT_FOLDER + "/filtered_${stream}.log",
        stdout_excerpts=excerpts("stdout", 1),
        stderr_excerpts=excerpts("stderr", 2),
    )


def _choose_log_dir(request: LaunchRequest, translation: Translation) -> LaunchRequest:
    if request.log_dir == os.devnull:
        return replace(request, log_dir=None)
    keeps_logs = any(request.output.hidden.values()) or any(request.output.prefixed.values())
    if request.log_dir or not keeps_logs or translation.dry_run:
        return request
    import tempfile

    folder = tempfile.mkdtemp(prefix="dlaunch-logs-")
    translation.notes.append(f"the ranks' logs go to {folder}; --log-dir chooses the folder")
    return replace(request, log_dir=folder)


def _streams(given: ForeignArg) -> Streams:
    text = given.value.replace(" ", "")
    if not re.fullmatch(r"[0-3]|[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        given.reject("0 (neither), 1 (stdout), 2 (stderr) or 3 (both); or one for each local rank: 0:1,1:3")
    pairs = (pair.rpartition(":") for pair in text.split(","))
    return {rank and str(int(rank)): int(streams) for rank, _, streams in pairs}


def _flag(name: str, *short: str, takes_value: bool = True) -> Flag:
    spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}", *short))
    return Flag(name, tuple(spellings), takes_value)


_FLAGS = (
    *map(_flag, _WITH_VALUE),
    _flag("redirects", "-r"),
    _flag("tee", "-t"),
    *(_flag(name, takes_value=False) for name in _WITHOUT_VALUE),
)
DIALECT = Dialect("torchrun", _FLAGS, translate, variable_prefix="PET_")
