"""The programs under tests/programs, which the tests run as ranks and as other processes."""

import shutil
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parents[1] / "programs"


def program(name):
    """The path of tests/programs/NAME, as in `program("signals/save_on_term.py")`."""
    path = PROGRAMS / name
    assert path.is_file(), f"there is no {path}"
    return path


def copy_program(folder, name, to="job.py"):
    """A copy at FOLDER/TO, for a test that depends on the program's name or place."""
    return Path(shutil.copy(program(name), Path(folder) / to))


def line_of(name, text):
    """The number of the program's one line that holds `text`."""
    lines = program(name).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return number
