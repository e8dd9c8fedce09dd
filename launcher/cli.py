"""The `dlaunch` command: picks the subcommand, and imports its code only then."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import click

from dlaunch.launcher import options

_ABOUT = """Start the ranks of a distributed job on this node, and see them to their end.

\b
  dlaunch --nproc 8 train.py --lr 0.1
  dlaunch --nproc 8 --nnodes 4 --store tcp://node0:29400 train.py

Options stop at the script. Each has a variable too: --log-dir is DLAUNCH_LOG_DIR.
"""


def _run(**values: Any) -> NoReturn:
    from dlaunch.launcher.run import run

    sys.exit(run(values))


def _run_command() -> click.Command:
    settings = {
        "allow_interspersed_args": False,
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
    }
    return click.Command("dlaunch", settings, _run, options.run_options(), _ABOUT, no_args_is_help=True)


def main() -> None:
    arguments = sys.argv[1:]
    _run_command().main(arguments[1:] if arguments[:1] == ["run"] else arguments, "dlaunch")
