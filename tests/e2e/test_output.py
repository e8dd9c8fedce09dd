"""The ranks' output."""

import os
import re
import subprocess

import pytest

from dlaunch.launcher.output.writer import HIGH_WATER
from support import needs
from support.jobs import Job, alive, eventually, pids, run, write_script
from support.programs import program


def test_lines_stay_whole_and_streams_apart():
    job = run("--nproc", 4, program("output/lines_in_halves.py"))
    for fd, lines in ((1, job.stdout.splitlines()), (2, job.stderr.splitlines()[1:])):
        expected = [f"[{rank}] fd{fd} rank{rank} line{line}" for rank in range(4) for line in range(20)]
        assert sorted(lines) == sorted(expected)


def test_bad_utf8_an_unfinished_line_and_a_huge_line_survive_in_output_and_logs(tmp_path):
    source = "import sys\nsys.stdout.buffer.write(b'\\xff\\xfe\\n' + b'x' * 2500000 + b'\\nunfinished')"
    job = run("--nproc", 2, "--log-dir", tmp_path / "logs", write_script(tmp_path, source))
    expected = [b"\xff\xfe", b"x" * 2**20, b"x" * 2**20, b"x" * (2500000 - 2**21), b"unfinished"]
    for rank in range(2):
        lines = job.raw["stdout"].splitlines()
        assert [line[4:] for line in lines if line.startswith(b"[%d] " % rank)] == expected
        (log,) = (tmp_path / "logs").glob(f"*/attempt-0/rank-{rank}.log")
        assert log.read_bytes() == b"\xff\xfe\n" + b"x" * 2500000 + b"\nunfinished"


def test_a_tqdm_bar_shows_while_it_runs():
    with Job("--nproc", 2, program("output/progress_bar.py"), stdin=subprocess.PIPE) as job:
        job.expect("[0]  50%|")
        job.process.stdin.close()
        assert job.wait() == 0
    assert re.search(r"\[0\] 100%.* 2/2 .*\n\Z", job.stderr)


@pytest.mark.slow
def test_a_reader_that_never_reads_does_not_hang_supervision(tmp_path):
    reader, writer = os.pipe()
    with Job("--nproc", 2, program("output/flood.py"), HIGH_WATER, stdout=writer, cwd=tmp_path) as job:
        assert job.wait(30) == 3
    os.close(reader)
    os.close(writer)
    assert not any(map(alive, pids(job.stderr)))


@pytest.mark.slow
def test_a_slow_reader_loses_nothing(tmp_path):
    reader, writer = os.pipe()
    source = "import sys\nfor n in range(100000): print(n, 'x' * 100)\nprint('end', file=sys.stderr)"
    with Job(write_script(tmp_path, source), stdout=writer) as job, open(reader, "rb") as output:
        os.close(writer)
        eventually(lambda: job.stderr)
        assert [int(line.split()[0]) for line in output] == list(range(100000))
        assert job.wait() == 0


def test_a_vanished_reader_does_not_end_the_job(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    source = "import sys\nfor n in range(50000): print(n)\nprint('end', file=sys.stderr)"
    job = run("--nproc", 2, write_script(tmp_path, source), stdout=writer)
    os.close(writer)
    assert job.stderr.count("] end") == 2


def test_a_full_disk_costs_one_warning(tmp_path):
    needs.root()
    small_disk = [
        "unshare",
        "-m",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=4k none {tmp_path}/logs && exec "$@"',
        "sh",
    ]
    (tmp_path / "logs").mkdir()
    script = write_script(tmp_path, "for n in range(20000): print(n)")
    job = run("--nproc", 2, "--log-dir", tmp_path / "logs", script, wrap=small_disk)
    assert job.stdout.count("\n") == 40000
    assert job.stderr.count("No space left on device") == 1
