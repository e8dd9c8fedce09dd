"""Every flag of the other launchers, and which of them a word on the command line is."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

TORCHRUN, PADDLE, MPIEXEC = "torchrun", "Paddle's launcher", "mpiexec"


@dataclass(frozen=True)
class Flag:
    launcher: str
    name: str  # as that launcher's parser calls it
    spellings: tuple[str, ...]
    takes_value: bool = True


def _torchrun(name: str, *short: str, takes_value: bool = True) -> Flag:
    spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}", *short))
    return Flag(TORCHRUN, name, tuple(spellings), takes_value)


_TORCHRUN_VALUES = (
    *("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "local_addr"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "max_restarts", "shutdown_timeout"),
    *("monitor_interval", "start_method", "event_log_handler", "role", "numa_binding", "signals_to_handle"),
    *("log_dir", "logs_specs", "local_ranks_filter", "duplicate_stdout_filters", "duplicate_stderr_filters"),
)
# --use-env is of torch.distributed.launch, whose command lines are otherwise torchrun's.
_TORCHRUN_SWITCHES = ("standalone", "module", "no_python", "run_path", "virtual_local_rank", "use_env")
_PADDLE = (
    *("master", "rank", "ips", "host", "start_port", "sort_ip", "job_id", "run_mode", "legacy"),
    *("devices", "gpus", "xpus", "npus", "max_restart", "elastic_level", "elastic_timeout"),
    *("log_level", "log_overwrite", "enable_gpu_log"),
    *("auto_parallel_config", "auto_cluster_config", "auto_tuner_json"),
    *("servers", "trainers", "trainer_num", "server_num", "gloo_port", "with_gloo"),
)

FLAGS = (
    *map(_torchrun, _TORCHRUN_VALUES),
    _torchrun("redirects", "-r"),
    _torchrun("tee", "-t"),
    *(_torchrun(name, takes_value=False) for name in _TORCHRUN_SWITCHES),
    *(Flag(PADDLE, name, (f"--{name}",)) for name in _PADDLE),
    Flag(MPIEXEC, "n", ("-n", "-np", "--np", "--n")),
)
BY_SPELLING = {spelling: flag for flag in FLAGS for spelling in flag.spellings}


def expansions(word: str, own: Collection[str]) -> list[Flag]:
    """What an abbreviation may stand for, as argparse allows. torchrun's flags come before Paddle's.

    The start of an option that only we have is a slip of the finger, and no abbreviation.
    """
    if not word.startswith("--") or any(name.startswith(word) and name not in BY_SPELLING for name in own):
        return []
    found = [flag for flag in FLAGS if any(spelling.startswith(word) for spelling in flag.spellings)]
    return [flag for flag in found if flag.launcher == found[0].launcher]
