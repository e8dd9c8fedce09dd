import json
import re
import sys
from pathlib import Path

import pytest

from support import needs
from support.jobs import run

PROGRAM = Path(__file__).parent / "programs" / "gradient_sync.py"
CHECKS = re.findall(r"^def (check_\w+)", PROGRAM.read_text(), re.M)


def passed(folder):
    return [json.loads(record.read_text()) for record in folder.glob("*.json")]


@pytest.mark.slow
def test_every_check_passes_without_a_launcher(tmp_path):
    run(PROGRAM, tmp_path, "numpy", command=[sys.executable])
    assert passed(tmp_path) == [CHECKS]


@pytest.mark.parametrize(
    ("kind", "ranks", "options"),
    [("numpy", 3, []), ("numpy", 2, ["--check-collectives"]), ("torch", 2, []), ("paddle", 2, [])],
)
def test_every_check_passes_on_every_rank(tmp_path, kind, ranks, options):
    needs.package(kind)
    run("--nproc", ranks, *options, PROGRAM, tmp_path, kind)
    assert passed(tmp_path) == [CHECKS] * ranks
