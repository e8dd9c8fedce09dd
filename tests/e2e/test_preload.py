"""A rank, forked or fresh, behaves as `python script.py` does."""

import subprocess
import sys

import pytest

from support.jobs import Job, run, write_script

SCRIPTS = {
    "identity": """
        import sys, os, signal, threading, gc
        main = sys.modules["__main__"]
        print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, __package__, __doc__)
        print(sorted(globals()), vars(main) is globals(), type(__loader__).__name__, type(__builtins__))
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
        print(signal.set_wakeup_fd(-1), gc.isenabled(),
              threading.enumerate()[0].name, threading.active_count())
        print(sys.stdin.name, sys.stdin.encoding, sys.stdout.encoding, sys.excepthook, sys.orig_argv[1:])
        """,
    "teardown": """
        import atexit, sys, threading, time
        class Last:
            def __del__(self):
                print("collected")
        last = Last()
        atexit.register(print, "atexit")
        threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
        sys.exit(3)
        """,
    "traceback": """
        def inner():
            raise ValueError("bad") from KeyError("why")
        inner()
        """,
    "hook": """
        import sys, traceback
        sys.excepthook = lambda kind, error, trace: print("hook", traceback.extract_tb(trace)[-1].lineno)
        1 / 0
        """,
    "syntax": "def broken(:\n",
    "message": "raise SystemExit('no data')",
    "multiprocessing": """
        import multiprocessing
        def square(x):
            return x * x
        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(square, range(3)))
        """,
    "neighbours": "import json, select\nprint(json.OURS)",
}


@pytest.mark.parametrize("preload", ["none", "numpy"])
@pytest.mark.parametrize(
    ("name", "command"), [*((name, ["job.py"]) for name in SCRIPTS), ("identity", ["-m", "job"])], ids=str
)
def test_a_rank_matches_plain_python(tmp_path, name, command, preload):
    write_script(tmp_path, SCRIPTS[name])
    if name == "neighbours":
        write_script(tmp_path, "OURS = 'the script has its own json'", "json.py")
    plain = subprocess.run(
        [sys.executable, *command, "x"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    launcher = [sys.executable, "-I", "-m", "dlaunch"]
    job = run("--preload", preload, *command, "x", cwd=tmp_path, command=launcher, expect=plain.returncode)
    start, _, rest = job.stderr.partition("\n")
    assert ("preloaded" in start) == (preload != "none")
    assert (job.stdout, rest.partition("dlaunch: ")[0]) == (plain.stdout, plain.stderr)


def test_forked_ranks_draw_their_own_random_numbers(tmp_path):
    source = "import random\nimport numpy.random\nprint(random.random(), numpy.random.rand())"
    job = run("--nproc", 4, "--no-prefix", write_script(tmp_path, source))
    assert "preloaded numpy" in job.stderr
    assert len(set(job.stdout.split())) == 8


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("import os\nRANK = os.environ.get('RANK')", "RANK, which differs"),
        (
            "import threading, time\nthreading.Thread(target=time.sleep, args=[9], daemon=True).start()",
            "a thread",
        ),
        ("import os\nif not os.path.exists('once'):\n    open('once', 'w').close()\n    os.abort()", "died"),
    ],
)
def test_an_unsafe_module_gives_fresh_ranks_and_a_reason(tmp_path, module, reason):
    write_script(tmp_path, module, "helper.py")
    script = write_script(tmp_path, "import os, helper\nprint(getattr(helper, 'RANK', os.environ['RANK']))")
    job = run("--nproc", 2, "--preload", "helper", script, cwd=tmp_path)
    assert sorted(job.stdout.splitlines()) == ["[0] 0", "[1] 1"]
    assert "fresh processes" in job.stderr
    assert reason in job.stderr


def test_a_librarys_own_generator_is_seeded_anew_unless_it_was_given_a_seed(tmp_path):
    write_script(tmp_path, "import random\nfree, fixed = random.Random(), random.Random(1)", "helper.py")
    script = write_script(tmp_path, "import helper\nprint(helper.free.random(), helper.fixed.random())")
    job = run("--nproc", 3, "--no-prefix", "--preload", "helper", script, cwd=tmp_path)
    free, fixed = zip(*map(str.split, job.stdout.splitlines()), strict=True)
    assert "preloaded helper" in job.stderr
    assert (len(set(free)), len(set(fixed))) == (3, 1)


def test_a_package_that_proves_unsafe_leaves_its_safe_dependencies_preloaded(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    unsafe = """
        import os, numpy
        os.set_inheritable(os.open(__file__, os.O_RDONLY), True)
        os.environ["LEFT_BEHIND"] = RANK = os.environ.get("RANK", "none")
        """
    write_script(site, unsafe, "accelerate.py")
    source = """
        import os, sys
        import accelerate
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        inherited = b"LEFT_BEHIND" in open("/proc/self/environ", "rb").read()
        print(accelerate.RANK, files.count(accelerate.__file__), inherited)
        """
    job = run("--nproc", 2, "--verbose", write_script(tmp_path, source), env={"PYTHONPATH": str(site)})
    assert sorted(job.stdout.splitlines()) == ["[0] 0 1 False", "[1] 1 1 False"]
    assert "preloaded numpy\n" in job.stderr
    assert "not preloading accelerate: RANK, which differs" in job.stderr


def test_a_variable_set_before_an_import_still_comes_first(tmp_path):
    source = (
        "import os, sys\nprint('numpy' in sys.modules)\nos.environ['OMP_NUM_THREADS'] = '3'\nimport numpy"
    )
    with Job("--nproc", 2, "--no-prefix", write_script(tmp_path, source)) as job:
        assert job.wait() == 0
    assert job.stdout.split() == ["False", "False"]
