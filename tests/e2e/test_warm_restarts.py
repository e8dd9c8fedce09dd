"""The fork server learns what ranks import, and no rank can tell."""

import json
import os
import shutil
import stat
import sys

import pytest

from support import needs
from support.jobs import Job, eventually, run
from support.programs import PROGRAMS, copy_program, program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks are forked only on Linux")

COLD, WARM = ["accelerate"], ["accelerate", "accelerate.late"]


class Project:
    """A script, its own module set_up.py, and an installed package."""

    def __init__(self, folder):
        self.folder, self.site, self.cache = folder, folder / "site-packages", folder / "cache"
        shutil.copytree(PROGRAMS / "warm/accelerate", self.site / "accelerate")
        self.script = copy_program(folder, "warm/imports_late.py")
        self.set_up("")

    def set_up(self, source):
        (self.folder / "set_up.py").write_text(f"import os, sys\n{source}\n")

    def install(self, name, source):
        (self.site / f"accelerate/{name}.py").write_text(f"import os\nPID = os.getpid()\n{source}\n")

    def start(self, *options, arguments=(), **env):
        env = {"PYTHONPATH": str(self.site), "XDG_CACHE_HOME": str(self.cache), "LATE": WARM[1], **env}
        words = ["--max-restarts", 1, "--no-prefix", "-v", *options, self.script, *arguments]
        return Job(*words, cwd=self.folder, env=env)

    def launch(self, *options, **more):
        with self.start(*options, **more) as self.job:
            assert self.job.wait() == 0, self.job.output
        return reports(self.job)[-1]

    def restart(self, job):
        """Returns the second attempt's report."""
        (self.folder / "go").touch()
        assert job.wait() == 0, job.output
        return reports(job)[-1]


def reports(job):
    return [json.loads(line) for line in job.stdout.splitlines()]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_running_job_learns_and_its_restart_looks_like_its_first_attempt(project):
    project.set_up("import logging.config\nlogging.config.dictConfig({'version': 1})")
    with project.start(HOLD="1") as job:
        job.expect("learned for the next attempt: accelerate.late")
        project.restart(job)
    first, second = reports(job)
    assert (first["warm"], second["warm"]) == (COLD, WARM)
    assert first["seen"] == second["seen"]


def test_the_next_snapshot_starts_warm_unless_its_own_module_has_changed(project, tmp_path_factory):
    project.site = project.site.rename(tmp_path_factory.mktemp("host") / "site-packages")
    sync = ["--hosts", "localhost", "--sync"]
    assert [project.launch(*sync)["warm"] for _ in range(2)] == [COLD, WARM]
    project.set_up("# edited")
    assert project.launch(*sync)["warm"] == COLD


def test_the_next_launch_starts_warm_unless_told_what_to_preload(project):
    assert project.launch("--preload", "none")["warm"] == []
    assert project.launch("--preload", "accelerate")["warm"] == COLD
    assert not project.cache.exists()
    assert project.launch()["warm"] == COLD
    assert project.launch(arguments=["--another"])["warm"] == WARM
    assert project.launch("--preload", "accelerate")["warm"] == COLD
    [file] = (project.cache / "dlaunch/imports").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]


def test_imports_are_learned_also_after_an_unknown_one(project):
    copy_program(project.folder, "warm/own_module_first.py")
    with project.start() as first:
        assert first.wait() == 0
    with project.start() as second:
        assert second.wait() == 0
    assert (first.stdout, second.stdout) == ("False\n", "True\n")


def test_native_code_is_learned_only_if_no_variable_had_changed(project):
    copy_program(project.folder, "warm/native_after_set_up.py")
    project.launch()
    project.launch("--nproc", 2)
    assert "preloaded numpy" in project.job.stderr
    assert len(set(reports(project.job))) == 2
    project.set_up("os.environ['ANY'] = '1'")
    project.launch()
    project.launch()
    assert "not learning numpy: the script had changed the variable ANY" in project.job.stderr
    assert "fresh processes" in project.job.stderr


@pytest.mark.parametrize(
    ("set_up", "reason"),
    [
        ("os.environ['late_mode'.upper()] = os.environ['RANK']", "changed the variable LATE_MODE"),
        (
            "if os.environ['RANK'] == '9': os.environ['LATE_MODE'] = 'x'",
            "which the script may set",
        ),
        ("if os.environ['RANK'] == '1': sys.path.insert(0, '/nowhere')", "changed sys.path"),
        ("os.chdir('/')", "changed the working directory"),
    ],
)
def test_an_import_that_depends_on_the_scripts_set_up_is_left_out(project, set_up, reason):
    project.set_up(set_up)
    project.launch("--nproc", 2)
    first = sorted(reports(project.job), key=str)
    assert project.launch("--nproc", 2)["warm"] == COLD
    assert sorted(reports(project.job), key=str) == first
    assert reason in project.job.stderr


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("RANK = os.environ.get('RANK')", "RANK, which differs"),
        (
            "from threading import *\nThread(target=Event().wait, daemon=True).start()",
            "a thread",
        ),
        ("os.write(2, b'hello\\n')", "it prints"),
        ("import random\nrandom.random()", "random generator"),
        ("import set_up", "set_up.py is the script's own"),
        ("if 'RANK' not in open('/proc/self/environ').read() + str([*os.environ]): os.abort()", "died"),
    ],
    ids=["rank", "thread", "output", "generator", "own module", "crash"],
)
def test_an_unsafe_import_is_left_out_and_the_others_are_kept(project, source, reason):
    project.install("unsafe", source)
    late = "accelerate.late accelerate.unsafe"
    project.launch(LATE=late)
    assert project.launch(LATE=late)["warm"] == WARM
    assert reason in project.job.stderr.partition("not learning accelerate.unsafe: ")[2].splitlines()[0]


@pytest.mark.slow
def test_an_import_that_crashes_or_hangs_the_standby_harms_no_rank_and_delays_no_restart(project):
    in_server = "'RANK' not in [*os.environ]"
    project.install("crashes", f"if {in_server}: os.abort()")
    project.install("hangs", f"if {in_server}: open('hanging', 'w').close(); os.system('sleep 100')")
    with project.start(HOLD="1", LATE="accelerate.crashes accelerate.hangs") as job:
        eventually((project.folder / "hanging").exists, what=lambda: job.output)
        assert "attempt 1 failed" not in job.stderr
        (project.folder / "go").touch()
        assert job.wait(20) == 0
    assert reports(job)[1]["warm"] == COLD
    assert "not learning accelerate.crashes" in job.stderr
    assert "what they left" not in job.stderr


def test_a_rank_that_takes_another_branch_imports_afresh(project):
    project.set_up("if 'BRANCH' in os.environ: os.environ['late_mode'.upper()] = 'special'")
    project.launch()
    report = project.launch(BRANCH="1")
    assert "preloading what ranks imported before: accelerate.late" in project.job.stderr
    assert (report["warm"], report["mode"]) == (COLD, "special")


def test_a_learned_submodule_is_there_for_code_that_uses_it_without_an_import(project):
    project.set_up("import accelerate\nif 'USE' in os.environ: print(accelerate.late.PID != os.getpid())")
    project.launch()
    with project.start(USE="1") as job:
        assert job.wait() == 0, job.output
    assert job.stdout.startswith("True\n")


def test_a_rank_that_cannot_import_afresh_says_so_once_and_the_next_launch_is_right(project):
    copy_program(project.folder, "warm/native_after_set_up.py")
    project.set_up("if 'BRANCH' in os.environ: os.environ['any'.upper()] = '1'")
    project.launch()
    project.launch("--nproc", 2, BRANCH="1")
    assert project.job.stderr.count("warning: numpy was preloaded") == 1
    project.launch(BRANCH="1")
    assert "fresh processes" in project.job.stderr


@pytest.mark.parametrize("change", ["script", "own module", "package", "variable", "arguments"])
def test_what_was_learned_is_forgotten_after_a_change(project, change):
    project.set_up("if '--other' in sys.argv: os.environ['late_mode'.upper()] = 'special'")
    project.launch()
    if change == "script":
        project.script.write_text(project.script.read_text() + "# edited\n")
    elif change == "own module":
        project.set_up("# edited")
    elif change == "package":
        (project.site / "new-1.0.dist-info").mkdir()
    elif change == "variable":
        assert project.launch()["warm"] == WARM
    more = {"variable": {"LATE_MODE": "special"}, "arguments": {"arguments": ["--other"]}}.get(change, {})
    assert project.launch(**more)["warm"] == COLD
    assert "preloading what ranks imported" not in project.job.stderr


@pytest.mark.parametrize("preload", ["auto", "accelerate.late"])
def test_a_restart_runs_the_code_as_it_is_now(project, preload):
    project.launch()
    with project.start("--preload", preload, HOLD="1") as job:
        job.expect('"warm"')
        late = project.site / "accelerate/late.py"
        late.write_text(late.read_text().replace("plain", "upgraded"))
        second = project.restart(job)
    assert (second["warm"], second["mode"]) == (WARM, "upgraded")
    assert f"importing anew: {late} has changed" in job.stderr


def test_a_restart_of_an_edited_script_chooses_its_preload_anew(project):
    with project.start(HOLD="1") as job:
        job.expect('"warm"')
        project.script.write_text(project.script.read_text().replace("import json", "import json; pass"))
        assert project.restart(job)["warm"] == []


def test_a_bad_cache_changes_nothing_but_speed(project):
    project.launch()
    [file] = (project.cache / "dlaunch/imports").iterdir()
    file.write_bytes(file.read_bytes().replace(b"accelerate.late", b"accelerate.lame"))
    assert project.launch()["warm"] == COLD
    file.unlink()
    os.mkfifo(file)
    assert project.launch()["warm"] == COLD
    shutil.rmtree(project.cache)
    project.cache.touch()
    assert project.launch()["warm"] == COLD


def test_the_cache_keeps_only_the_latest_files(project):
    folder = project.cache / "dlaunch/imports"
    folder.mkdir(parents=True)
    for number in range(100):
        (folder / str(number)).touch()
        os.utime(folder / str(number), (number, number))
    project.launch()
    assert len(list(folder.iterdir())) == 64
    assert project.launch()["warm"] == WARM


@pytest.mark.slow
def test_torch_trains_the_same_with_dynamo_learned(tmp_path):
    needs.package("torch")
    words = ["--nproc", 2, "--no-prefix", "-v", program("warm/ddp.py")]
    jobs = [run(*words, cwd=tmp_path, env={"XDG_CACHE_HOME": f"{tmp_path}/cache"}) for _ in range(2)]
    cold, warm = (reports(job)[0] for job in jobs)
    assert (cold["loaded_sympy"], warm["loaded_sympy"]) == (True, False), jobs[1].stderr
    assert cold["result"] == warm["result"]
    assert "warning" not in jobs[1].stderr
