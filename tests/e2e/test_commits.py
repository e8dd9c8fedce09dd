"""Training state that outlives ranks, nodes and jobs; `dlaunch restart`; and moving off a bad host."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from support import needs
from support.jobs import ROOT, Job, alive, eventually, pids, run, write_script
from support.programs import copy_program, program
from support.sshd import Logins

ADD = program("commits/add_steps.py")
SAMPLES = ROOT / "tests/formats/samples"
TWO_NODES = ["--hosts", "localhost:1,localhost:1"]


def sums(steps):
    total = {float(sum(range(steps)))}
    return f"sums {total} {total}"


def starts(job):
    return [int(step) for step in re.findall(r"from step (\d+)", job.stdout)]


def saved(folder):
    """The folders of the commits, oldest first."""
    return sorted(Path(folder, "state").glob("step-*"))


def held_by(job):
    sizes = {}
    for fd in Path(f"/proc/{job.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the agent opens and closes other files meanwhile
            if "memfd:" in os.readlink(fd):
                status = fd.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def launch(folder, *args, expect=0, nodes=("--nproc", 2), **options):
    return run(*nodes, "--state-dir", "state", ADD, *args, cwd=folder, expect=expect, **options)


@pytest.mark.parametrize("nodes", [["--nproc", 2], TWO_NODES], ids=["one node", "two"])
def test_a_killed_rank_costs_only_the_steps_since_the_last_commit(nodes):
    job = run(*nodes, "--max-restarts", 1, ADD, 9, "--every", 2, "--kill", 7)
    assert starts(job)[:2] == [0, 0] and starts(job)[2:] in ([4, 4], [6, 6])  # rank 0 may lag by one
    assert job.stdout.count(sums(9)) == 2
    assert f"resuming after step {starts(job)[2]}" in job.stderr


def test_a_restart_before_the_first_commit_says_that_it_starts_from_step_0():
    job = run("--nproc", 2, "--max-restarts", 1, ADD, 3, "--kill", 0)
    assert "starting from step 0" in job.stderr and job.stdout.count(sums(3)) == 2


def test_the_state_needs_no_room_in_dev_shm_and_the_agent_holds_two_commits(make_cluster):
    cluster = make_cluster(1)
    cluster.hosts[0].sh("mount -o remount,size=64k /dev/shm")
    job = cluster.launch(cluster.hosts[0], "--nproc", 2, ADD, 30, "--hold", 20, "--size", 1 << 20)
    job.expect("holding", 2)
    assert 1 <= held_by(job) / (3 * 8 << 20) < 2.1
    (cluster.folder / "go").touch()
    assert job.wait() == 0 and job.stdout.count(sums(30)) == 2


def test_the_agent_lets_go_of_a_larger_worlds_parts(tmp_path):
    launch(tmp_path, 2, "--size", 1 << 20, nodes=("--nproc", 4))
    with Job(
        "--nproc", 2, "--state-dir", "state", ADD, 9, "--hold", 8, "--size", 1 << 20, cwd=tmp_path
    ) as job:
        job.expect("holding", 2)
        assert starts(job) == [2, 2] and 1 <= held_by(job) / (3 * 8 << 20) < 2.1


@pytest.fixture
def site(make_cluster):
    """Four hosts that know each other through a store on a fifth."""
    cluster = make_cluster(4)
    cluster.launch(cluster.infra, "store", "serve").expect("tcp://")
    options = ["--store", "tcp://infra:29400", "--job-id", "j", "--node-timeout", 3, "--max-restarts", 3]
    cluster.start = lambda number, *args: cluster.launch(cluster.hosts[number], *options, *args)
    return cluster


def test_a_new_node_fetches_what_a_lost_one_held(site):
    command = ["--nnodes", 2, "--nproc", 2, ADD, 9, "--hold", 5]
    survivor, lost = (site.start(number, "--node-rank", number, *command) for number in range(2))
    for job in (survivor, lost):
        job.expect("holding", 2)
    lost.process.kill()
    newcomer = site.start(2, *command)
    newcomer.expect("holding", 2)
    (site.folder / "go").touch()
    for job in (survivor, newcomer):
        assert job.wait() == 0, job.output
        assert job.stdout.count(sums(9)) == 2 and starts(job)[-1] in (4, 5)


@pytest.mark.slow
def test_a_node_may_be_lost_after_a_restart_from_a_commit_that_had_no_copy_yet(site):
    site.throttle(*site.hosts[:2], rate="2mbit")  # a copy takes 3 s
    command = ["--nnodes", 2, ADD, 4, "--hold", 2]
    survivor, lost = (site.start(number, "--node-rank", number, *command) for number in range(2))
    for job in (survivor, lost):
        job.expect("holding")
    os.kill(pids(survivor.stdout)[0], signal.SIGKILL)
    for job in (survivor, lost):
        job.expect("holding", 2)
    lost.process.kill()
    newcomer = site.start(2, *command)
    eventually(lambda: "holding" in newcomer.stdout or survivor.process.poll() is not None)
    (site.folder / "go").touch()
    assert survivor.wait() == 0 and newcomer.wait() == 0, survivor.output
    assert starts(survivor) == [0, 2, 1] and sums(4) in newcomer.stdout


@pytest.mark.slow
def test_a_second_node_may_be_lost_before_the_next_commit(site):
    command = ["--nnodes", 2, ADD, 9, "--every", 4, "--hold", 6]
    jobs = [site.start(number, "--node-rank", number, *command) for number in range(2)]
    for job in jobs:
        job.expect("holding")
    for lost in range(2):
        time.sleep(1)  # for the copies, of which nothing is said
        jobs[lost].process.kill()
        jobs.append(site.start(lost + 2, *command))
        jobs[-1].expect("holding")
        jobs[-2].expect("holding", 2)  # the survivor sends its copy only once it has restored
    (site.folder / "go").touch()
    for job in jobs[2:]:
        assert job.wait() == 0 and starts(job)[-1] == 4 and sums(9) in job.stdout, job.output


def test_a_preempted_node_leaves_its_last_commit_behind(site):
    command = ["--nnodes", "1:2", "--last-call", 60, ADD, 9, "--hold", 5]
    preempted, other = (site.start(number, "--node-rank", number, *command) for number in range(2))
    for job in (preempted, other):
        job.expect("holding")
    preempted.process.terminate()
    other.expect("holding", 2)
    (site.folder / "go").touch()
    assert (preempted.wait(), other.wait()) == (143, 0)
    assert starts(other) == [0, 5] and sums(9) in other.stdout


@pytest.mark.parametrize("on_disk", [False, True])
def test_when_every_copy_in_memory_is_lost_the_job_fails_or_says_that_it_uses_the_disk(site, on_disk):
    command = [*["--state-dir", "state", "--state-every", "1ms"] * on_disk, ADD, 9, "--hold", 5]
    first = site.start(0, *command)
    first.expect("holding")
    spare = site.start(1, *command)
    spare.expect("stands by")
    eventually(lambda: not on_disk or list(site.folder.glob("state/*/shared.json")))
    first.process.kill()
    (site.folder / "go").touch()
    assert spare.wait() == (0 if on_disk else 125), spare.output
    if on_disk:
        assert re.search(r"resuming after step \d, from .*state", spare.stderr) and sums(9) in spare.stdout
    else:
        assert "the training state is lost" in spare.stderr and not spare.stdout


def test_only_the_jobs_own_agents_are_answered(site):
    command = ["--nnodes", 2, ADD, 9, "--hold", 5]
    jobs = [site.start(number, "--node-rank", number, *command) for number in range(2)]
    jobs[0].expect("holding")
    listening = site.hosts[0].sh("ss -Hltnp")
    ports = re.findall(rf"\*:(\d+) .*pid={jobs[0].process.pid},", listening)
    asker = f"{sys.executable} {program('commits/ask_without_secret.py')} node0"
    # The other port is for finding firewalls, and hangs up at once.
    assert sorted(int(site.hosts[2].sh(f"{asker} {port}")) for port in ports) == [0, 16]
    (site.folder / "go").touch()
    assert [job.wait() for job in jobs] == [0, 0]


# --state-dir


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("TERM", 143), ("failure", 137)])
@pytest.mark.parametrize("nodes", [["--nproc", 2], TWO_NODES], ids=["one node", "two"])
def test_a_new_launch_resumes_where_a_stopped_or_failed_one_was(tmp_path, nodes, ending, status):
    with Job(*nodes, "--state-dir", "state", ADD, 9, "--hold", 5, cwd=tmp_path) as job:
        job.expect("holding", 2)
        os.kill(job.process.pid if ending == "TERM" else pids(job.stdout)[0], status - 128)
        assert job.wait() == status and "step 5 is saved in" in job.stderr
    again = launch(tmp_path, 9)
    assert starts(again) == [5, 5] and again.stdout.count(sums(9)) == 2


@pytest.mark.slow
def test_it_is_written_while_the_job_runs_and_only_the_last_two_stay(tmp_path):
    with Job(
        *TWO_NODES, "--state-dir", "state", "--state-every", "50ms", ADD, 10**6, "--slow", cwd=tmp_path
    ) as job:
        seen = set()
        eventually(lambda: seen.update(saved(tmp_path)) or len(seen) >= 6)
        family = job.descendants()
        job.process.kill()
        eventually(lambda: not any(alive(member.pid) for member in family))
    assert len(saved(tmp_path)) <= 3  # the third is the one that was being written
    (tmp_path / "go").touch()
    last = int(saved(tmp_path)[-1].name.split("-")[1])
    again = launch(tmp_path, last + 2)
    assert starts(again)[0] > 1 and again.stdout.count(sums(last + 2)) == 2


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def flip_a_bit(folder):
    data = bytearray((path := folder / "rank-1.safetensors").read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "word"),
    [
        (flip_a_bit, "damaged"),
        (lambda folder: os.truncate(next(folder.glob("shared-*")), 10), "damaged"),
        (lambda folder: (folder / "rank-0.safetensors").unlink(), "damaged"),
        (lambda folder: make_pipe(folder / "rank-0.safetensors"), "damaged"),
        (lambda folder: make_pipe(folder / "shared.json"), "incomplete"),
        (lambda folder: (folder / "node-0.json").unlink(), "incomplete"),
        (lambda folder: (folder / "commit.json").write_text("[" * 100_000), "incomplete"),
    ],
)
def test_a_damaged_or_half_written_copy_falls_back_to_the_one_before_and_never_to_step_0(
    tmp_path, harm, word
):
    for steps in (3, 6):
        launch(tmp_path, steps)
    older, newer = saved(tmp_path)
    harm(shutil.copytree(newer, tmp_path / "alone" / "state" / newer.name))
    harm(newer)
    job = launch(tmp_path, 9)
    assert f"warning: step 6 in {older.parent} is {word}" in job.stderr
    assert starts(job)[-2:] == [3, 3] and job.stdout.count(sums(9)) == 2
    job = launch(tmp_path / "alone", 9, expect=125)
    assert "the training state is lost: step 6 in" in job.stderr and "sums" not in job.stdout


def test_a_second_job_on_the_folder_is_refused_but_not_after_the_first_was_killed(tmp_path):
    with Job("--state-dir", "state", ADD, 9, "--hold", 5, cwd=tmp_path) as first:
        first.expect("holding")
        assert "another job is using --state-dir" in launch(tmp_path, 9, expect=2).stderr
        first.process.send_signal(signal.SIGKILL)
        first.wait()
    assert sums(2) in launch(tmp_path, 2).stdout
    assert not list(tmp_path.glob("state/.lock*"))


def test_a_job_that_waited_for_its_nodes_resumes_from_what_another_wrote_meanwhile(site):
    command = ["--state-dir", "state", "--nnodes", 2, ADD, 9]
    early = site.start(0, *command)
    early.expect("1 of 2")
    assert "step 4 is saved" in launch(site.folder, 4).stderr
    shutil.copytree(site.folder / "state", site.folder / "empty", ignore=lambda _, names: names)
    late = site.start(1, *command[:1], "empty", *command[2:])  # so that no node knows of step 4 at first
    for job in (early, late):
        assert job.wait() == 0, job.output
        assert starts(job)[-1] == 4 and sums(9) in job.stdout
    assert starts(early) == [4]


@pytest.mark.parametrize("victim", ["the store's node", "the guardian"])
def test_it_is_written_when_the_job_ends_without_its_coordinators_word(tmp_path, victim):
    nodes = TWO_NODES if victim == "the store's node" else ["--nproc", 2]
    with Job(*nodes, "--state-dir", "state", ADD, 9, "--hold", 5, cwd=tmp_path) as job:
        job.expect("holding", 2)
        ancestors = psutil.Process(int(re.search(r"\[0\] .* pid (\d+)", job.stdout)[1])).parents()
        helpers = list(itertools.takewhile(lambda each: "boot.py" in str(each.cmdline()), ancestors))
        (helpers[-1] if victim == "the guardian" else ancestors[len(helpers)]).kill()
        assert job.wait() == 125
    again = launch(tmp_path, 9)
    assert starts(again)[0] in (4, 5) and again.stdout.count(sums(9)) == 2


@pytest.mark.slow
def test_files_that_a_dead_node_had_claimed_are_written_by_the_one_with_the_copy(tmp_path):
    with Job(
        *TWO_NODES, "--state-dir", "state", "--state-every", "1ms", ADD, 5, "--hold", 4, cwd=tmp_path
    ) as job:
        job.expect("holding", 2)
        origin = eventually(lambda: saved(tmp_path))[0].name.split("-", 2)[2].rpartition("-")[0]
        (last := tmp_path / "state" / f"step-{5:08}-{origin}-5").mkdir()
        (last / ".node-1.claim").touch()
        (tmp_path / "go").touch()
        assert job.wait() == 0
    assert starts(launch(tmp_path, 9)) == [5, 5]


def test_a_mistaken_folder_does_not_start_from_step_0_in_silence(tmp_path):
    assert "starting from step 0: " in launch(tmp_path, 2).stderr
    assert "is one commit; give the folder" in run("--state-dir", saved(tmp_path)[0], ADD, 4, expect=2).stderr


def test_a_job_whose_state_cannot_be_written_has_not_succeeded(make_cluster):
    cluster = make_cluster(1)
    cluster.hosts[0].sh(
        f"mkdir {cluster.folder}/state; mount -t tmpfs -o size=64k none {cluster.folder}/state"
    )
    job = cluster.launch(cluster.hosts[0], "--state-dir", "state", ADD, 2)
    assert job.wait() == 125
    assert "cannot write the state to" in job.stderr and "No space left" in job.stderr
    cluster.hosts[0].sh(f"rm -r {cluster.folder}/state/*")
    preempted = cluster.launch(cluster.hosts[0], "--state-dir", "state", ADD, 9, "--hold", 2)
    preempted.expect("holding")
    preempted.process.terminate()
    assert preempted.wait() == 125


def test_nor_has_one_whose_other_host_fails_to_write_after_the_first_has_ended(make_cluster):
    cluster = make_cluster(2)
    logins, (first, last) = cluster.enter_context(Logins(cluster)), cluster.hosts
    last.sh(f"mkdir {cluster.folder}/state; mount -t tmpfs -o size=64k none {cluster.folder}/state")
    node, ended = '(eval "$SSH_ORIGINAL_COMMAND")', cluster.folder / "ended"
    logins.at_login(first, f"{node}; touch {ended}; exit")
    logins.at_login(last, f"{node}; until [ -e {ended} ]; do sleep 0.1; done; sleep 0.3; exit 125")
    options = ["--hosts", "node0,node1", "--state-dir", "state"]
    job = cluster.launch(cluster.infra, *options, ADD, 2, env=logins.env)
    assert job.wait() == 125, job.output
    assert re.search("failed: node1 cannot write the state to .* No space left", job.stderr)


def test_a_folder_of_a_later_release_is_refused_and_left_alone(tmp_path):
    launch(tmp_path, 2)
    (description,) = tmp_path.glob("state/*/commit.json")
    description.write_text(json.dumps({"version": 2, "commit": "of another form"}))
    assert "written by a later dlaunch" in launch(tmp_path, 4, expect=2).stderr
    assert saved(tmp_path) == [description.parent]


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("state-dir-*")), ids=lambda path: path.name)
def test_folders_of_every_format_open(tmp_path, sample):
    shutil.copytree(sample, tmp_path / "state")
    job = launch(tmp_path, 9, "--size", 4)
    assert starts(job) == [5, 5] and job.stdout.count(sums(9)) == 2


def test_other_tools_open_the_files(tmp_path):
    needs.package("safetensors")
    from safetensors.numpy import load_file

    launch(tmp_path, 3, "--size", 4)
    found = {
        name: list(value)
        for path in saved(tmp_path)[0].glob("shared-*")
        for name, value in load_file(path).items()
    }
    assert found == {"shared": [3.0] * 4}


def test_options_without_effect_are_not_passed_over(tmp_path):
    assert "add --state-dir" in run("--state-every", 5, ADD, 1, expect=2).stderr
    job = run("--state-dir", tmp_path / "state", write_script(tmp_path, ""))
    assert "--state-dir has had no effect" in job.stderr


# dlaunch restart


@pytest.fixture
def own_records(tmp_path, monkeypatch):
    """A node that an earlier test killed seems alive for a while."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "records"))


@pytest.mark.parametrize("nodes", [["--nproc", 2], TWO_NODES], ids=["one node", "two"])
@pytest.mark.usefixtures("own_records")
def test_restart_changes_the_code_and_neither_loses_a_step_nor_spends_a_restart(tmp_path, nodes):
    script = copy_program(tmp_path, "commits/add_steps.py")
    with Job(*nodes, script, 10**6, "--slow", "--every", 7, cwd=tmp_path) as job:
        job.expect("finished step 8;", 2)
        script.write_text(script.read_text().replace('"first"', '"second"'))
        said = run("restart").stdout
        job.expect("second code", 2)
        resumed = starts(job)[-1]
        job.expect(f"finished step {resumed + 1};", 2)
        run("stop")
    assert f"has begun attempt 2, after step {resumed}" in said
    assert job.stdout.count(f"on {socket.gethostname()}, restart 0") == 4
    assert [job.stdout.count(f"finished step {step};") for step in range(resumed)] == [2] * resumed
    # With no collective to hold it, a rank that heard of the pause too late goes on alone.
    assert job.stdout.count(f"finished step {resumed};") in (2, 3)


@pytest.mark.usefixtures("own_records")
def test_restart_refuses_a_script_that_does_not_compile_and_the_job_goes_on(tmp_path):
    script = copy_program(tmp_path, "commits/add_steps.py")
    with Job(script, 9, "--hold", 5, cwd=tmp_path) as job:
        job.expect("holding")
        script.write_text("def (")
        assert "would fail with SyntaxError" in run("restart", expect=125).stderr
        (tmp_path / "go").touch()
        assert job.wait() == 0 and starts(job) == [0]


@pytest.mark.usefixtures("own_records")
def test_restart_works_after_the_coordinators_node_was_left_out(tmp_path):
    first = "import os, sys\nif os.environ['RANK'] == '0' and os.environ['WORLD_SIZE'] == '2': sys.exit(3)\n"
    script = write_script(tmp_path, first + Path(ADD).read_text())
    with Job(
        *TWO_NODES, "--nnodes", "1:2", "--max-restarts", 2, script, 10**6, "--slow", cwd=tmp_path
    ) as job:
        job.expect("finished step 3;")
        assert "has begun attempt 4" in run("restart").stdout
        run("stop")


@pytest.mark.usefixtures("own_records")
def test_restart_needs_a_running_job_and_leaves_a_script_of_that_name_alone(tmp_path):
    assert "no job of yours is running" in run("restart", expect=1).stderr
    write_script(tmp_path, "print('the script')", "restart")
    assert run("restart", cwd=tmp_path).stdout == "the script\n"


# A bad host


@pytest.mark.parametrize("fault", ["host", "rank"])
def test_the_job_moves_off_a_bad_host_unless_the_failure_follows(make_cluster, fault):
    cluster = make_cluster(3)
    env = cluster.enter_context(Logins(cluster)).env
    options = ["--hosts", "node[0-2]", "--nnodes", 2, "--nproc", 1, "--max-restarts", 3]
    job = cluster.launch(cluster.infra, *options, program("commits/fail_on_node1.py"), fault, env=env)
    assert job.wait() == 0, job.output
    assert job.stderr.count("node1 was the cause twice running; node2 takes its place") == 1
    assert ("node1 is taken back" in job.stderr) == (fault == "rank")
    assert ("restart 2 ran on node2;" if fault == "host" else "restart 3 ran on node1;") in job.stdout


@pytest.mark.slow
def test_the_guides_two_examples_reach_the_same_loss(tmp_path):
    needs.package("torch")
    options, examples = ["--nproc", 4, "--max-restarts", 1], ROOT / "scripts" / "examples"
    saving = run(*options, examples / "ddp.py", "--fail-at", 150, "--checkpoint", "ddp.pt", cwd=tmp_path)
    keeping = run(*options, examples / "ddp_state.py", "--fail-at", 150)
    assert re.search("resuming after step 14[89]", keeping.stderr)
    assert keeping.stdout == saving.stdout and "step 300" in keeping.stdout
