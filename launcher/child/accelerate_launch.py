"""Runs `accelerate launch` up to where it would start processes, and tells what it has decided.

It has a process of its own: Accelerate imports torch, and the ranks' torch must find these variables set.
The flags come as JSON on stdin, since some are secrets, and the answer goes as JSON to stdout.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import gc
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

_LAUNCHERS = ("simple", "multi_gpu", "deepspeed", "tpu", "tpu_pod", "sagemaker")
# Accelerate uses them to choose the launcher.
_CHOOSING = ("compute_environment", "distributed_type", "use_cpu")


class _Watched(argparse.Namespace):
    """Accelerate drops in silence the settings that a launcher does not read."""

    read: set[str] = set()  # noqa: RUF012

    def __getattribute__(self, name: str) -> Any:
        _Watched.read.add(name)
        return super().__getattribute__(name)


def _configured(config: Any, args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    """What the file says beyond the defaults, under the flags' names."""
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if isinstance(value, dict):
            for key, setting in value.items():
                prefixed = f"{name.removesuffix('_config')}_{key}"
                yield (prefixed if hasattr(args, prefixed) else key), setting
        elif name not in _CHOOSING and value not in (field.default, False, "no", []):
            yield name, value


def _variables(launch: Any, launcher: str, args: argparse.Namespace) -> dict[str, str]:
    # Placing the ranks is dlaunch's part. With these, Accelerate looks for no mpirun and no other machine.
    alone = {"num_machines": 1, "main_process_port": 0, "mpirun_hostfile": None}
    watched, before = _Watched(**{**vars(args), **alone}), dict(os.environ)
    if launcher == "simple":
        env = launch.prepare_simple_launcher_cmd_env(watched)[1]
    elif launcher == "deepspeed":
        env = launch.prepare_deepspeed_cmd_env(watched)[1]
    else:
        env = launch.prepare_multi_gpu_env(watched)
    if not launch.check_cuda_p2p_ib_support():
        env = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1", **env}
    masks = [name for name in env if env[name] == args.gpu_ids and ("VISIBLE" in name or "MASK" in name)]
    if not masks and args.gpu_ids != "all":  # this torch has no devices
        _Watched.read.discard("gpu_ids")
    return {name: value for name, value in env.items() if before.get(name) != value or name in masks}


def _decide(flags: list[str], answer: dict[str, Any]) -> None:
    from accelerate.commands import launch

    def fail(message: str) -> NoReturn:
        raise ValueError(message)

    def load(path: str | None) -> Any:
        answer["config_file"] = path or launch.default_config_file
        try:
            configs.append(load_config(path))
        except AttributeError:
            fail("the file is empty, or is no mapping of settings such as distributed_type")
        return configs[0]

    configs: list[Any] = []
    load_config, launch.load_config_from_file = launch.load_config_from_file, load
    for name in _LAUNCHERS:
        getattr(launch, f"{name}_launcher")  # one that we did not replace would start the job
        setattr(
            launch, f"{name}_launcher", functools.partial(lambda name, *_: answer.update(launcher=name), name)
        )
    parser = launch.launch_command_parser()
    parser.error = fail
    args = parser.parse_args([*flags, "script"])
    launch.launch_command(args)
    if answer["launcher"] not in _LAUNCHERS[:3]:
        return
    configured = dict(_configured(configs[0], args)) if configs else {}
    answer["variables"] = _variables(launch, answer["launcher"], args)
    answer["configured"] = {name: str(value) for name, value in configured.items() if value is not None}
    # Some of the file's settings lose to the default of their flag.
    lost = [name for name, value in configured.items() if getattr(args, name, None) != value]
    answer["lost"], answer["read"] = lost, sorted(_Watched.read)
    answer["num_processes"] = int(args.num_processes)


def main(_: list[str]) -> None:
    gc.disable()
    answer: dict[str, Any] = {}
    with open(os.dup(1), "w") as output:
        os.dup2(2, 1)  # imports print
        try:
            _decide(json.load(sys.stdin), answer)
        except Exception as error:
            is_worded = isinstance(error, ValueError | OSError | RuntimeError | ImportError)
            answer["error"] = str(error) if is_worded else f"{type(error).__name__}: {error}"
            answer["is_missing"] = isinstance(error, ModuleNotFoundError) and error.name == "accelerate"
        json.dump(answer, output)
    os._exit(0)  # unloading torch takes a fifth as long as loading it
