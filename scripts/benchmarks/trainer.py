"""Time dlaunch beside torchrun, from the command to its exit, for one step of the Transformers Trainer.

Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial

from measure import JOBS, interleave, machine, positive, program, time_command
from results import faster, headline, report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=4)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()

    ranks, job = options.ranks, str(JOBS / "trainer.py")
    torchrun = [program("torchrun"), "--standalone", "--local-addr", "127.0.0.1"]
    commands = {
        "ours": [program("dlaunch"), "--nproc", str(ranks), job],
        "peer": [*torchrun, "--nproc-per-node", str(ranks), job],
    }
    done = f"steps=1 world={ranks};"
    contenders = {name: partial(time_command, command, done, ranks) for name, command in commands.items()}
    times = interleave(contenders, options.repeats)
    ours, peer = times["ours"], times["peer"]
    headline(f"Start a Transformers Trainer, {ranks} ranks", "torchrun", peer.median / ours.median)
    print(f"{machine('torch', 'transformers', 'accelerate')}.")
    print(f"{ranks} ranks; the median and range of {options.repeats} interleaved runs.\n")
    return report([faster("Trainer, one step", ours, "torchrun", peer, 2.5)])


if __name__ == "__main__":
    sys.exit(main())
