"""The C extension under sanitizers, and which memory a group gets. The suite has the rest."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support import needs
from support.jobs import ROOT, run

SOURCES = ROOT / "collectives/engines/shm"
PROGRAMS = Path(__file__).parent / "programs"


def compile_c(output, *arguments):
    flags = ["-O1", "-g", "-Wall", "-Werror", f"-I{SOURCES}", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([needs.program("gcc"), *flags, *arguments, "-o", output], check=True)
    return output


@pytest.mark.slow
def test_the_suite_is_clean_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover"]
    extension = compile_c(tmp_path / "native.so", *flags, *SOURCES.glob("*.c"))
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # UCX would hook the allocator too.
    env = [f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0", "UCX_MEM_EVENTS=no"]
    program = [PROGRAMS / "with_extension.py", extension, PROGRAMS / "everything.py", tmp_path, "numpy"]
    run("--nproc", 3, "--preload", "none", *(f"--env={pair}" for pair in env), *program)
    assert len(list(tmp_path.glob("shared-memory.*.json"))) == 3


def test_the_memory_ordering_leaves_no_race(tmp_path):
    sources = [
        PROGRAMS / "threads.c",
        *(SOURCES / f"{name}.c" for name in ("barrier", "collectives", "network", "two_level")),
    ]
    program = compile_c(tmp_path / "threads", "-fsanitize=thread", "-pthread", *sources)
    # The sanitizer cannot cope with the wide address randomisation of newer kernels.
    done = subprocess.run([needs.program("setarch"), "-R", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "all agreed\n"), done.stderr


def test_ranks_share_memory_without_using_up_a_small_dev_shm(make_cluster):
    cluster = make_cluster(2)
    cluster.hosts[1].sh("mount -o remount,size=64m /dev/shm")
    jobs = cluster.launch_job([2, 2], PROGRAMS / "which_engine.py")
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    for job, place in zip(jobs, ("/dev/shm/", "/memfd:"), strict=True):
        assert job.stdout.count("over shared memory within 2 hosts>") == 2
        assert job.stdout.count("over shared memory>") == 2
        assert re.findall(r"maps (.*)", job.stdout) == [f"{place} {place}"] * 2


def test_nodes_on_one_machine_share_memory_and_those_known_to_be_apart_do_not_probe(make_cluster):
    cluster = make_cluster(2)
    options = ["--nnodes", 3, "--store", "tcp://node0:29400"]
    jobs = [
        cluster.launch(
            cluster.hosts[host], *options, "--node-rank", node, "--nproc", nproc, PROGRAMS / "node_pairs.py"
        )
        for node, (host, nproc) in enumerate([(0, 1), (0, 1), (1, 2)])
    ]
    assert [job.wait() for job in jobs] == [0] * 3, [job.output for job in jobs]
    output = "".join(job.stdout for job in jobs)
    assert "(0, 1) on (0, 1): probe.called=True group.host.shares_memory=True" in output
    assert "(1, 2) on (1, 2): probe.called=False group.host.shares_memory=False" in output
    assert "(2, 3) on (2, 2): probe.called=True group.host.shares_memory=True" in output
