"""Time dlaunch beside its peers, from command to exit, and measure an idle agent.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from functools import partial

import psutil
from measure import JOBS, Sample, interleave, machine, positive, program, time_command, user_environment
from results import Row, faster, headline, report

# `--help` is over so quickly that it takes more runs to see through the noise.
HELP_REPEATS_FACTOR = 6


def time_jobs(launchers: dict[str, list[str]], job: str, options: argparse.Namespace) -> dict[str, Sample]:
    expect = f"sum={options.ranks * (options.ranks + 1) // 2};"
    contenders = {
        name: partial(time_command, [*launcher, str(JOBS / job)], expect, options.ranks)
        for name, launcher in launchers.items()
    }
    return interleave(contenders, options.repeats)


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
    ranks = str(options.ranks)
    launchers = {
        "ours": [program("dlaunch"), "--nproc", ranks],
        "peer": [program("mpiexec"), "-n", ranks, sys.executable],
    }
    times = time_jobs(launchers, "mpi_all_reduce.py", options)
    headline(f"Start an mpi4py job, {ranks} ranks", "mpiexec", times["peer"].median / times["ours"].median)
    return [faster("mpi4py script", times["ours"], "MPICH's mpiexec", times["peer"], 1.15)]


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
    runs = f"{options.repeats} interleaved runs ({options.repeats * HELP_REPEATS_FACTOR} for `--help`)"
    print(f"{options.ranks} ranks; the median and range of {runs}.\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
