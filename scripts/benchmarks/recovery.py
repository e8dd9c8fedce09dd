"""Time dlaunch beside torchrun, from a rank's SIGKILL until all ranks are through the next all-reduce.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import re
import shlex
import subprocess
import sys
from functools import partial

from measure import COMMAND_SECONDS, JOBS, interleave, machine, positive, program, user_environment
from results import faster, headline, report

# Without it torchrun's restarted ranks read the addresses of the dead ones.
TORCHRUN_ENV = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]


def time_recovery(launcher: list[str], ranks: int) -> float:
    command = [*launcher, "--max-restarts", "1", str(JOBS / "torch_recover.py")]
    done = subprocess.run(
        ["timeout", str(COMMAND_SECONDS), *command],  # by TERM: a launcher must get to stop its ranks
        env=user_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    output = done.stdout
    if done.returncode != 0 or output.count(f"sum={ranks * (ranks + 1) // 2};") != ranks:
        sys.exit(f"{shlex.join(command)} did not recover (status {done.returncode}):\n{output}{done.stderr}")
    (killed,) = re.findall(r"killed=([\d.]+);", output)
    return max(map(float, re.findall(r"recovered=([\d.]+);", output))) - float(killed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=8)
    parser.add_argument("--repeats", type=positive, default=5)
    options = parser.parse_args()

    torchrun = [*TORCHRUN_ENV, program("torchrun"), "--standalone", "--local-addr", "127.0.0.1"]
    launchers = {
        "ours": [program("dlaunch"), "--nproc", str(options.ranks)],
        "peer": [*torchrun, "--nproc-per-node", str(options.ranks)],
    }
    contenders = {name: partial(time_recovery, words, options.ranks) for name, words in launchers.items()}
    times = interleave(contenders, options.repeats)
    case, ours = "SIGKILL to the next all-reduce", times["ours"]
    headline(
        f"Recover from a killed rank, {options.ranks} ranks", "torchrun", times["peer"].median / ours.median
    )
    row = faster(case, ours, "torchrun", times["peer"], 10)
    print(f"{machine('torch')}.")
    print(f"{options.ranks} ranks; the median and range of {options.repeats} interleaved runs.\n")
    return report([row._replace(target=f"{row.target}, under 1 s", met=row.met and ours.median < 1)])


if __name__ == "__main__":
    sys.exit(main())
