"""Rerun the benchmarks, and redraw the tables of the performance page, its chart and the README's ratios.

Each table stands between the comments `<!-- NAME -->` and `<!-- end -->`, and is what NAME.py printed,
less the targets. Exits with 1 if a benchmark failed or missed a target.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path

from chart import draw
from measure import table
from results import headlines

HERE = Path(__file__).resolve().parent
README, PAGE = HERE.parents[1] / "README.md", HERE.parents[1] / "docs/reference/performance.md"
_BLOCK = re.compile(r"^<!-- (\w+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
_TABLE = re.compile(r"(?:^\|.*\|\n)+", re.MULTILINE)
_TARGET_COLUMNS = ("Target", "Met")
_README_PEERS = ("torchrun", "torchft", "the faster MPI", "the faster of gloo and MPICH", "torch's TCPStore")


def for_docs(printed: re.Match[str]) -> str:
    """A table without its targets, and unpadded like the docs' others."""
    header, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in printed[0].splitlines())
    kept = [index for index, name in enumerate(header) if name not in _TARGET_COLUMNS]
    title, *lines = (" | ".join(row[index] for index in kept).rstrip(" |") for row in (header, *rows))
    return "\n".join([title, "|".join(["---"] * len(kept)), *lines, ""])


def fill(page: Path, name: str, text: str) -> None:
    body = _TABLE.sub(for_docs, text.strip() + "\n")
    block = f"<!-- {name} -->\n{body}\n<!-- end -->"  # the blank line ends the table
    page.write_text(_BLOCK.sub(lambda found: block if found[1] == name else found[0], page.read_text()))


def rerun(name: str) -> bool:
    print(f"== {name}", flush=True)
    done = subprocess.run([sys.executable, HERE / f"{name}.py"], stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.stdout.rstrip().endswith(("|", "-->")) and "| --- |" in done.stdout:
        fill(PAGE, name, done.stdout)
    else:
        print(f"{name} did not finish, so its old table stays", file=sys.stderr)
        return False
    return done.returncode == 0


def main() -> int:
    known = _BLOCK.findall(PAGE.read_text())
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(known)}")
    missed = [name for name in names if not rerun(name)]
    ratios = headlines(PAGE.read_text())
    draw(ratios, PAGE.with_suffix(".svg"))
    rows = [[case, peer, f"{ratio:.1f}x"] for case, peer, ratio in ratios if peer in _README_PEERS]
    fill(README, "headlines", table(["Case", "Beside", "As fast"], rows))
    if missed:
        print(f"failed, or missed a target: {', '.join(missed)}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
