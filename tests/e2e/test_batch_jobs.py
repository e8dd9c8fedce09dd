"""Jobs with the variables and files of PBS, LSF and Grid Engine, on pretend hosts with a real sshd.

The schedulers themselves are not here, so blaunch and qrsh are scripts that hand their command to ssh.
"""

import pytest

from support import devices
from support.jobs import run, write_script
from support.sshd import Logins

SUM = """
    import os
    from mpi4py import MPI
    if hosts := MPI.COMM_WORLD.gather(os.uname().nodename):
        print("hosts:", *hosts)
"""


@pytest.fixture(scope="module")
def site(two_hosts):
    with Logins(two_hosts) as logins:
        two_hosts.ssh = logins.env["DLAUNCH_SSH"]
        write_script(two_hosts.folder, SUM)
        yield two_hosts


def hosts(site, *options, env):
    """The job's script runs on its first host."""
    job = run("--no-prefix", *options, "job.py", wrap=site.hosts[0].wrap, env=env)
    return job.stdout.removeprefix("hosts:").split()


def test_a_pbs_job_runs_a_rank_for_each_line_of_its_node_file(site):
    (site.folder / "nodes").write_text("node0\nnode1\nnode1\n")
    env = {"PBS_NODEFILE": f"{site.folder}/nodes", "DLAUNCH_SSH": site.ssh}
    assert hosts(site, env=env) == ["node0", "node1", "node1"]
    assert "node1: 2 ranks" in run("--dry-run", "job.py", wrap=site.hosts[0].wrap, env=env).stdout


@pytest.mark.usefixtures("no_device_settings")
def test_on_a_host_with_accelerators_the_slots_are_its_cores(site):
    write_script(site.folder, f'#!/bin/sh\nexec {site.ssh} "$@"', "blaunch").chmod(0o755)
    env = {"LSB_MCPU_HOSTS": "node0 32 node1 1", "LSF_BINDIR": str(site.folder), **devices.nvidia(2)}
    assert hosts(site, env=env) == ["node0", "node0", "node1"]


def test_grid_engines_hosts_are_reached_by_qrsh_and_its_refusal_is_passed_on(site):
    (site.folder / "queues").write_text("node0 1 main.q@node0 UNDEFINED\nnode1 2 main.q@node1 UNDEFINED\n")
    env = {"PE_HOSTFILE": f"{site.folder}/queues", "SGE_BINARY_PATH": str(site.folder)}
    qrsh = f'#!/bin/sh\n[ "$1" = -inherit ] && shift && exec {site.ssh} "$@"'
    write_script(site.folder, qrsh, "qrsh").chmod(0o755)
    assert hosts(site, "--nnodes", 2, "--nproc_per_node", 1, env=env) == ["node0", "node1"]
    write_script(site.folder, "#!/bin/sh\necho no such task >&2; exit 1", "qrsh")
    said = run("job.py", wrap=site.hosts[0].wrap, env=env, expect=125).stderr
    assert all(words in said for words in ("qrsh -inherit ended", "no such task", "DLAUNCH_SSH=ssh"))
