"""Time dlaunch beside its peers, from command to exit, and measure an idle agent.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
from measure import JOBS, Sample, interleave, machine, positive, program, time_command, user_environment
from results import Row, faster, headline, report

# These are over so quickly that it takes more runs to see through the noise.
MPI_REPEATS_FACTOR, HELP_REPEATS_FACTOR = 3, 6


def time_jobs(
    launchers: dict[str, list[str]], job: str, options: argparse.Namespace, factor: int = 1
) -> dict[str, Sample]:
    expect = f"sum={options.ranks * (options.ranks + 1) // 2};"
    contenders = {
        name: partial(time_command, [*launcher, str(JOBS / job)], expect, options.ranks)
        for name, launcher in launchers.items()
    }
    return interleave(contenders, options.repeats * factor)


def torch_rows(options: argparse.Namespace) -> list[Row]:
    ranks = str(options.ranks)
    launchers = {
        "preloaded": [program("dlaunch"), "--nproc", ranks],
        "fresh": [program("dlaunch"), "--preload", "none", "--nproc", ranks],
        "peer": [program("torchrun"), "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks],
    }
    times = time_jobs(launchers, "torch_all_reduce.py", options)
    return [
        faster("torch script", times["preloaded"], "torchrun", times["peer"], 3.5),
        faster("torch script, `--preload none`", times["fresh"], "torchrun", times["peer"], 1),
    ]


def mpi_rows(options: argparse.Namespace) -> list[Row]:
    python = os.environ.get("TEST_PYTHON_OPENMPI") or sys.exit("Open MPI is missing; use scripts/benchmark")
    # More ranks than cores need no flag under dlaunch, and neither does root.
    open_mpi = [str(Path(python).with_name("mpiexec")), "--allow-run-as-root", "--oversubscribe"]
    cases = [("MPICH", [program("mpiexec")], sys.executable, 1.5), ("Open MPI", open_mpi, python, 2)]
    ranks, rows = str(options.ranks), []
    for name, mpiexec, interpreter, target in cases:
        launchers = {
            "ours": [program("dlaunch"), "--nproc", ranks, "--python", interpreter],
            "peer": [*mpiexec, "-n", ranks, interpreter],
        }
        times = time_jobs(launchers, "mpi_all_reduce.py", options, MPI_REPEATS_FACTOR)
        ratio = times["peer"].median / times["ours"].median
        headline(f"Start an mpi4py job on {name}, {ranks} ranks", "mpiexec", ratio)
        rows.append(faster(f"mpi4py script, {name}", times["ours"], "its mpiexec", times["peer"], target))
    return rows


def help_rows(options: argparse.Namespace) -> list[Row]:
    contenders = {
        "ours": partial(time_command, [program("dlaunch"), "--help"], "Usage:"),
        "peer": partial(time_command, [sys.executable, "-c", "import click"]),
    }
    times = interleave(contenders, options.repeats * HELP_REPEATS_FACTOR)
    ours, peer = times["ours"], times["peer"]
    ratio = ours.median / peer.median
    theirs = f"`import click`: {peer.milliseconds()}"
    return [
        Row("`--help`", ours.milliseconds(), theirs, f"{ratio:.2f}x as long", "at most 1.5x", ratio <= 1.5)
    ]


def idle_rows(options: argparse.Namespace) -> list[Row]:
    command = [program("dlaunch"), "--nproc", str(options.ranks), str(JOBS / "idle.py")]
    with subprocess.Popen(
        command,
        env=user_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert process.stdout and process.stderr
        try:
            if not all(b"idle" in process.stdout.readline() for _ in range(options.ranks)):
                sys.exit(f"the idle job did not start:\n{process.stderr.read().decode()}")
            agent = psutil.Process(process.pid)
            before = sum(agent.cpu_times()[:2])
            time.sleep(options.idle_seconds)
            if process.poll() is not None:
                sys.exit(f"the idle job ended early:\n{process.stderr.read().decode()}")
            share = (sum(agent.cpu_times()[:2]) - before) / options.idle_seconds
            mebibytes = agent.memory_info().rss / (1 << 20)
        finally:
            process.terminate()
            process.communicate()
    return [
        Row("idle agent, resident memory", f"{mebibytes:.1f} MiB", "", "", "under 50 MiB", mebibytes < 50),
        Row("idle agent, CPU", f"{share:.1%} of a core", "", "", "under 1%", share < 0.01),
    ]


CASES = {"torch": torch_rows, "mpi": mpi_rows, "help": help_rows, "idle": idle_rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--ranks", type=positive, default=8)
    parser.add_argument("--repeats", type=positive, default=5)
    parser.add_argument("--idle-seconds", type=positive, default=10)
    options = parser.parse_args()

    rows: list[Row] = []
    for case in options.only:
        print(f"measuring {case}", file=sys.stderr)
        rows += CASES[case](options)
    print(f"{machine('torch', 'mpi4py', 'mpich', 'click')}.")
    of_mpi, of_help = (options.repeats * factor for factor in (MPI_REPEATS_FACTOR, HELP_REPEATS_FACTOR))
    runs = f"{options.repeats} interleaved runs ({of_mpi} for mpi4py, {of_help} for `--help`)"
    print(f"{options.ranks} ranks; the median and range of {runs}.\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
