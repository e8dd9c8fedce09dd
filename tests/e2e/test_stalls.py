"""A job that hangs says on whom it waits; one that does not is left alone."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support import needs
from support.jobs import Job, eventually, run, write_script

SET_UP = {
    "dlaunch": "import dlaunch\ncomm = dlaunch.init()\nrank = comm.rank",
    "torch": "import torch.distributed as comm\ncomm.init_process_group('gloo')\nrank = comm.get_rank()",
    "mpi4py": "from mpi4py import MPI\ncomm = MPI.COMM_WORLD\nrank = comm.rank",
    "paddle": "import paddle.distributed as comm\ncomm.init_parallel_env()\nrank = comm.get_rank()",
}
HANG = """{set_up}
import ctypes, os, signal, sys, time
def load():
    {odd}
comm.barrier()
print("pid", rank, os.getpid())
if rank == 1:
    load()
comm.barrier()
"""
LINE = "job.py:6 in load"
CHATTER = "while True: print('still here'); time.sleep(0.05)"
HOLD_GIL = "ctypes.PyDLL(None).sleep(600)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"

# As in most containers: the calls by which py-spy reads another process fail.
NO_PTRACE = """
import ctypes, os, struct, sys
denied = {"x86_64": (101, 310), "aarch64": (117, 270)}[os.uname().machine]
rules = [(0x20, 0, 0, 0), (0x15, 2, 0, denied[0]), (0x15, 1, 0, denied[1])]
rules += [(6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc, long = ctypes.CDLL(None), ctypes.c_long
assert libc.prctl(38, long(1), long(0), long(0), long(0)) == 0
assert libc.prctl(22, long(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def hang(tmp_path, library, odd):
    needs.package(library)
    return write_script(tmp_path, HANG.format(set_up=SET_UP[library], odd=odd))


def without_ptrace():
    return [sys.executable, "-c", NO_PTRACE]


@pytest.mark.parametrize(
    ("library", "odd", "says"),
    [
        ("dlaunch", CHATTER, f"running, at \\S*{LINE}"),
        ("torch", CHATTER, f"running, at \\S*{LINE}"),
        ("mpi4py", CHATTER, f"running, at \\S*{LINE}"),
        ("paddle", CHATTER, f"running, at \\S*{LINE}"),
        ("torch", HOLD_GIL, f"holding the GIL, at \\S*{LINE}"),
        ("mpi4py", FREEZE, f"stopped .*, at \\S*{LINE}"),
        ("mpi4py", "sys.exit(0)", "exiting, past the end of the script"),
        ("dlaunch", "os._exit(0)", r"gone \(exited with status 0\)"),
    ],
)
def test_a_stall_names_the_odd_rank_and_the_collective(tmp_path, library, odd, says):
    options = [
        "--nproc",
        3,
        "--stall-timeout",
        3 if library != "paddle" else 8,
        "--report",
        tmp_path / "r.json",
    ]
    job = run(*options, hang(tmp_path, library, odd), wrap=without_ptrace(), expect=124)
    headline = job.stderr.partition("failed: ")[2].splitlines()[0]
    assert re.search(f"rank 1 on {os.uname().nodename} is {says}; ranks 0, 2 wait in barrier", headline)
    cause = json.loads((tmp_path / "r.json").read_text())["cause"]
    assert (cause["kind"], cause["rank"]) == ("stall", 1)


@pytest.mark.parametrize("ptrace", [True, False])
def test_by_default_a_stall_is_reported_once_and_a_frozen_rank_stays_as_it_was(tmp_path, ptrace):
    script = hang(tmp_path, "dlaunch", FREEZE)
    with Job("--nproc", 2, "--stall-warn", 1, script, wrap=[] if ptrace else without_ptrace()) as job:
        job.expect("The job runs on")
        assert LINE in job.stderr
        frozen = psutil.Process(int(re.search(r"pid 1 (\d+)", job.stdout)[1]))
        eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)
        frozen.send_signal(signal.SIGCONT)
        assert job.wait() == 0
    assert job.stderr.count("dlaunch: stall") == 1


@pytest.mark.parametrize("library", ["dlaunch", "torch", "mpi4py"])
def test_a_silent_job_whose_collectives_advance_is_not_stalled(tmp_path, library):
    """Rank 0 is always found in the same barrier, and rank 1 in the same sleep."""
    needs.package(library)
    source = (
        f"{SET_UP[library]}\nimport time\nfor _ in range(10):\n    time.sleep(0.5 * rank)\n    comm.barrier()"
    )
    job = run("--nproc", 2, "--stall-warn", 2, write_script(tmp_path, source))
    assert "dlaunch: stall" not in job.stderr


def test_a_job_at_a_debuggers_prompt_or_without_collectives_is_not_stalled(tmp_path):
    source = (
        SET_UP["dlaunch"] + "\nimport time\ntime.sleep(3)\nif rank == 0:\n    breakpoint()\ncomm.barrier()"
    )
    with Job(
        "--nproc", 2, "--stall-timeout", 1.5, write_script(tmp_path, source), stdin=subprocess.PIPE
    ) as job:
        job.expect("(Pdb)")
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(4)
        job.process.stdin.write(b"c\n")
        job.process.stdin.close()
        assert job.wait() == 0


def test_a_rank_that_never_starts_mpi_is_named(tmp_path):
    source = "import os\nif os.environ['RANK'] != '1':\n    from mpi4py import MPI"
    job = run("--nproc", 2, "--stall-timeout", 2, write_script(tmp_path, source), expect=124)
    assert re.search("rank 1 on .* is gone .*; rank 0 waits in MPI_Init", job.stderr)


def test_a_stall_across_hosts_is_shown_on_every_node(make_cluster, tmp_path):
    cluster = make_cluster(3)
    options = ["--nnodes", 3, "--store", "tcp://node0:29400", "--stall-warn", 2, "--stall-timeout", 4]
    jobs = [cluster.launch(host, *options, hang(tmp_path, "dlaunch", CHATTER)) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [124] * 3
    for job in jobs:
        assert job.stderr.count("dlaunch: stall") == 1
        assert job.stderr.count("rank 1 on node1 is running") == 2
        assert "ranks 0, 2 on node0, node2: waiting in barrier" in job.stderr
