"""The checks, in the order in which they run. Each returns what it saw, or raises Failed or NotRun."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from measure import JOBS
from recovery import time_job
from slow_verdict import DEADLINE, Run, watch
from training import ENDLESS, torchrun

from accelerator_checks.machine import FRAMEWORKS, RANKS
from accelerator_checks.run import Check, Failed, NotRun, Trial, succeed
from support.jobs import ROOT

STATE_PROGRAMS = ROOT / "tests/programs/state"
KILLED_IN_STEP = 3
EAGER_STEPS, REPLAYS = 3, 20


def collectives(trial: Trial) -> str:
    # The first framework's ranks meet through the store, the next one's by the legacy bootstrap, and so on.
    usable = [name for name, framework in trial.machine.frameworks.items() if not framework.lacks]
    is_unified = usable.index(trial.framework) % 2 == 0
    with tempfile.TemporaryDirectory() as folder:
        program = ROOT / "tests/collectives/programs/on_hardware.py"
        trial.launch(program, folder, trial.framework, FLAGS_dynamic_static_unified_comm=str(is_unified))
        count = sum(len(json.loads(path.read_text())) for path in Path(folder).glob("*.0.json"))
    return f"{count} checks, by the {'unified' if is_unified else 'legacy'} bootstrap"


def exit_with_graph(trial: Trial) -> str:
    _need_gpu(trial)
    if trial.framework == "cupy" and trial.machine.vendor == "AMD":
        raise NotRun("CuPy cannot capture a stream on ROCm")
    with trial.started("--no-prefix", RANKS / "held_graph.py", trial.framework) as job:
        succeed(job)
        ended = time.monotonic()
    last_line = max(float(at) for at in re.findall(r"done at ([\d.]+)", job.stdout))
    return f"right sums from each replay; the job ended {ended - last_line:.1f} s after the script"


def state_of_torch(trial: Trial) -> str:
    device = trial.machine.kind.replace("gpu", "cuda")
    return _resumes_exactly(trial, STATE_PROGRAMS / "torch_tensors.py", device, ranks=1)


def state_of_ddp(trial: Trial) -> str:
    return _resumes_exactly(trial, RANKS / "ddp_with_state.py", ranks=trial.machine.ranks)


def state_of_paddle(trial: Trial) -> str:
    ranks = 1 if len(trial.machine.devices) == 1 else 2  # Paddle's own groups cannot share a device
    return _resumes_exactly(trial, STATE_PROGRAMS / "paddle_parallel.py", ranks=ranks)


def _resumes_exactly(trial: Trial, *program: object, ranks: int) -> str:
    def train(*kills: int) -> list[dict[str, Any]]:
        variables = {"KILLS": json.dumps(kills), "FLAGS_cudnn_deterministic": "1"}
        output = trial.launch("--no-prefix", "--max-restarts", len(kills), *program, ranks=ranks, **variables)
        reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"rank"')]
        reports = [report for report in reports if report["attempt"] == len(kills)]
        if len(reports) != ranks:
            raise Failed(f"{len(reports)} of {ranks} ranks gave a result in attempt {len(kills) + 1}")
        return sorted(reports, key=lambda report: report["rank"])

    for undisturbed, resumed in zip(train(), train(KILLED_IN_STEP), strict=True):
        rank, device = resumed["rank"], resumed["device"].replace("cuda", "gpu")
        if not device.startswith(trial.machine.kind):
            raise Failed(f"rank {rank}'s restored tensors are on {device}")
        if not resumed["first"]:
            raise Failed(f"rank {rank} began again from step 0")
        if resumed["result"] != undisturbed["result"]:
            raise Failed(f"after the restart, rank {rank} ended with other bits than in an undisturbed run")
    return "tensors and generators equal to the bit after a SIGKILL"


def torch_backend(trial: Trial) -> str:
    return trial.launch("--no-prefix", RANKS / "two_backends.py").rpartition("saw: ")[2].partition("\n")[0]


def graph_steps(trial: Trial) -> str:
    _need_gpu(trial)
    trial.launch(RANKS / "graph_steps.py", EAGER_STEPS, REPLAYS, ranks=1)
    if (steps := trial.report()["steps"]) != EAGER_STEPS + REPLAYS:
        raise Failed(f"dlaunch counted {steps} for {EAGER_STEPS} steps and {REPLAYS} replays")
    return f"{steps} counted, for {EAGER_STEPS} steps and {REPLAYS} replays"


def binding(trial: Trial) -> str:
    machine = trial.machine
    if not machine.devices:
        raise NotRun("it needs an accelerator")
    torch, ranks = machine.frameworks["torch"], min(machine.ranks, len(machine.devices))
    asked = "dlaunch" if torch.lacks or torch.fault or machine.kind != "gpu" else "torch"
    output = trial.launch(
        "--bind", "numa", RANKS / "numa_place.py", asked, *os.sched_getaffinity(0), ranks=ranks
    )
    nodes = [int(node) for node in re.findall(r"on NUMA node (-?\d+)", output)]
    if len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) < 2:
        raise NotRun("the job ran, but on one NUMA node there is nothing to choose")
    if min(nodes) < 0:
        raise NotRun("the job ran, but a device has no known NUMA node, or none whose CPUs we may use")
    return f"CPUs and memory next to each device, on {len(set(nodes))} NUMA node(s)"


def all_reduce_time(trial: Trial) -> str:
    _need_gpu(trial)
    with trial.started("--no-prefix", JOBS / "device_all_reduce.py") as job:
        job.wait(None)
        trial.figures = "\n".join(re.findall(r"^(?:.*, in µs|\|.*)$", job.stdout, re.MULTILINE))
        succeed(job)
    ratios = re.findall(r"\| (\d+\.\d{3}) \|", trial.figures)
    return f"{min(ratios)} to {max(ratios)} times as long as torch's, from 8 B to 128 MiB"


def recovery(trial: Trial) -> str:
    ranks = trial.machine.ranks

    def seconds(name: str, launcher: list[str], **variables: str) -> float:
        variables |= trial.environment()
        limit, began = trial.seconds(), time.monotonic()
        # The time to end is for torchrun, which leaves its ranks behind if it is killed first.
        limited = ["timeout", "--foreground", "--kill-after=35", str(limit)]
        command = ["env", *map("=".join, variables.items()), *limited, *launcher]
        try:
            # A device would finish any fixed number of steps before the signal arrives.
            times = time_job(ranks, command, keeps_state=name == "dlaunch", steps=ENDLESS)
        except SystemExit as error:
            trial.note(f"{name}: {error}")
            if time.monotonic() - began >= limit:
                raise trial.late(limit) from None
            raise Failed(f"the job failed under {name}, or did not resume") from None
        trial.note(f"{name}: {times}")
        return times.recovery

    with tempfile.TemporaryDirectory() as cache:  # of a script's imports, which the first launch fills
        ours = [*trial.launcher(ranks), "--max-restarts", "1"]
        first, later = [seconds("dlaunch", ours, XDG_CACHE_HOME=cache) for _ in range(2)]
    peer = seconds("torchrun", torchrun(ranks))
    seen = f"{later:.2f} s from SIGKILL to the next step ({first:.2f} s in a first launch)"
    seen += f", and {peer:.2f} s under torchrun"
    if later > peer:
        raise Failed(f"slower than torchrun: {seen}")
    return seen


def slow_rank(trial: Trial) -> str:
    rank = trial.machine.ranks - 1
    run = _watch(trial, "function", rank)
    if not run.is_right:
        said = run.said or f"nothing in {DEADLINE:g} s"
        raise Failed(f"rank {rank} has 20% more work, in augment, but dlaunch said {said}")
    return f"20% more work named after {run.seconds:.0f} s, with its function, as {run.excess:.0%}"


def even_job(trial: Trial) -> str:
    if not (run := _watch(trial, "none", 0)).is_right:
        raise Failed(f"the ranks have equal work, but dlaunch said {run.said}")
    return f"no alarm in {run.seconds:.0f} s and {trial.report()['steps']:,} steps"


def _watch(trial: Trial, cause: str, rank: int) -> Run:
    with trial.started(JOBS / "uneven_work.py", cause, rank) as job:
        run = watch([job], trial.report_path, cause, rank)
    if not trial.report()["steps"]:
        raise Failed("dlaunch counted no steps, so it judged no rank")
    return run


def _need_gpu(trial: Trial) -> None:
    if trial.machine.kind != "gpu":
        raise NotRun("it needs a GPU")


# Those that take longest and say least about a fault come last, where the time may be used up.
CHECKS = [
    *(Check("collectives", f"Collectives, {title}", name, collectives) for name, title in FRAMEWORKS.items()),
    *(
        Check("graphs", f"Exit with a CUDA graph held, {title}", name, exit_with_graph)
        for name, title in FRAMEWORKS.items()
    ),
    Check("graphs", "Steps of a CUDA graph", "torch", graph_steps),
    Check("state", "`State`, torch", "torch", state_of_torch),
    Check("state", "`State`, DDP", "torch", state_of_ddp),
    Check("state", "`State`, Paddle", "paddle", state_of_paddle),
    Check("backend", "torch's back end", "torch", torch_backend),
    Check("bind", "`--bind numa`", "", binding),
    Check("speed", "All-reduce within 5% of torch's", "torch", all_reduce_time),
    Check("recovery", "Recovery with `State`", "torch", recovery),
    Check("slow", "A slow rank", "torch", slow_rank),
    Check("slow", "An even job", "torch", even_job),
]
GROUPS = list(dict.fromkeys(check.group for check in CHECKS))
