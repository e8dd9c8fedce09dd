"""`dlaunch.launch`, called from where people call it."""

import concurrent.futures
import dataclasses
import gc
import os
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
import pytest

import dlaunch
from dlaunch.launcher.api import job as api_job
from support import needs
from support.jobs import Job, alive, eventually, run, write_script
from support.programs import copy_program, program

PYTHON = [sys.executable]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """However a call ends, it leaves no file."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("DEVICE", "cpu")
    yield folder
    eventually(lambda: not list(folder.glob("dlaunch-*")), 10, "an empty TMPDIR")


def rank():
    return int(os.environ["RANK"])


@dataclasses.dataclass
class Answer:
    rank: int
    total: np.ndarray

    def describe(self):
        return f"rank {self.rank}"


class BadBatch(Exception):
    def __init__(self, index):
        super().__init__(f"batch {index} is bad")
        self.index = index


def test_results_come_in_rank_order_and_the_caller_is_left_as_it_was(capsys, monkeypatch, tmp_path):
    write_script(tmp_path, "OFFSET = 10", "only_on_this_path.py")
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in {"NNODES": "4", "HOSTS": "nowhere.invalid", "NPROC": "9", "DRY_RUN": "1"}.items():
        monkeypatch.setenv(f"DLAUNCH_{name}", value)  # meant for the user's other jobs

    def work(length, *, scale):
        from only_on_this_path import OFFSET

        comm = dlaunch.init()
        print("out", os.environ["COLOUR"], "é")
        print("err", file=sys.stderr)
        return Answer(comm.rank, comm.all_reduce(np.full(length, OFFSET + comm.rank * scale, np.float32)))

    def state():
        gc.collect()  # of earlier tests' files
        handlers = [signal.getsignal(signum) for signum in signal.valid_signals()]
        return handlers, dict(os.environ), os.getcwd(), Answer.describe, psutil.Process().num_fds()

    before = state()
    answers = dlaunch.launch(work, 3, (5_000_000,), {"scale": 2}, env={"COLOUR": "red"})
    assert state() == before
    assert [(type(answer), answer.rank) for answer in answers] == [(Answer, 0), (Answer, 1), (Answer, 2)]
    assert all(answer.total.shape == (5_000_000,) and (answer.total == 36).all() for answer in answers)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[{number}] out red é" for number in range(3)]
    assert sorted(err.splitlines()) == [f"[{number}] err" for number in range(3)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows it")
def test_ps_shows_the_callers_script(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tools/sweep.py", "--lr=1"])
    shown = dlaunch.launch(lambda: " ".join(psutil.Process().cmdline()).strip(), 2)
    python = os.path.basename(sys.executable)
    assert shown == [f"sweep.py rank {number}: {python} tools/sweep.py --lr=1" for number in range(2)]


def test_torch_is_preloaded_and_the_cause_is_raised_and_not_its_victims():
    needs.package("torch")
    job = run(program("launch/torch_cause_and_victim.py"), command=PYTHON, expect=1)
    assert job.stdout == "[tensor([2., 2.]), tensor([2., 2.])]\n"
    assert "preloaded torch" in job.stderr and "rank 1 on" in job.stderr
    assert job.stderr.endswith("ValueError: bad batch\n") and "RuntimeError" not in job.stderr


def test_an_exception_keeps_its_type_and_shows_its_rank_and_traceback():
    def raising(make):
        def work():
            if rank() == 1:
                raise make()
            time.sleep(60)

        try:
            dlaunch.launch(work, 2)
        except BaseException as error:
            return error

    def holding_a_lock():
        error = KeyError("held")
        error.lock, error.step = threading.Lock(), 7
        return error

    def asserting():
        assert rank() == 5

    makers = [
        lambda: BadBatch(3),
        holding_a_lock,
        asserting,
        lambda: pytest.fail("no"),
        lambda: os.stat("/n/o"),
    ]
    with concurrent.futures.ThreadPoolExecutor(len(makers)) as pool:  # at once, and off the main thread
        own, locked, assertion, failed, missing = pool.map(raising, makers)
    assert (type(own), str(own), own.index) == (BadBatch, "batch 3 is bad", 3)
    assert str(own.__cause__).startswith("rank 1 on ") and "raise make()" in str(own.__cause__)
    assert "rank.py" not in str(own.__cause__)
    assert (type(locked), locked.args, locked.step) == (KeyError, ("held",), 7)
    assert type(assertion) is AssertionError and "assert 1 == 5" in str(assertion)
    assert type(failed) is pytest.fail.Exception
    assert (type(missing), missing.filename) == (FileNotFoundError, "/n/o")


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 on .* was killed by SIGKILL"),
        (lambda: sys.exit(3), "rank 1 on .* exited with status 3"),
        (lambda: sys.exit(0), "rank 1 exited with status 0 before the function returned"),
        (lambda: [threading.Lock()], "the result of rank 1, a list, cannot be pickled"),
    ],
)
def test_any_other_failure_is_a_dlaunch_error(act, said):
    with pytest.raises(dlaunch.DlaunchError, match=said):
        dlaunch.launch(lambda: rank() and act(), 2)


@pytest.mark.slow
def test_a_timeout_shows_where_the_ranks_were(tmp_path, monkeypatch):
    def dawdle():
        (tmp_path / "began").touch()
        time.sleep(60)

    def once_begun(job, stacks=api_job.Job.stacks):
        """On a busy machine the start alone may use up the timeout."""
        eventually((tmp_path / "began").exists)
        return stacks(job)

    monkeypatch.setattr(api_job.Job, "stacks", once_begun)
    with pytest.raises(TimeoutError, match=r"(?s)not finished after 3s.*dawdle") as caught:
        dlaunch.launch(dawdle, 2, timeout=3)
    assert isinstance(caught.value, dlaunch.DlaunchError) and "launched.py" not in str(caught.value)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"fn": 3}, "takes a function"),
        ({"nproc": 0}, "from 1 up"),
        ({"nproc": 5000}, "over the limit"),
        ({"args": "abc"}, r"args=\(x,\)"),
        ({"args": (threading.Lock(),)}, "cannot be sent to the ranks: cannot pickle"),
        ({"env": {"A": 1}}, "to strings"),
        ({"env": {"RANK": "1"}}, "cannot set RANK"),
        ({"env": {"DLAUNCH_GRACE": "soon"}}, "DLAUNCH_GRACE='soon': expected a duration"),
        ({"timeout": 0}, "above zero"),
    ],
)
def test_a_wrong_call_is_refused(keywords, said):
    with pytest.raises(ValueError, match=said) as caught:
        dlaunch.launch(**{"fn": print, **keywords})
    assert isinstance(caught.value, dlaunch.DlaunchError)


def test_code_that_launches_as_it_is_imported_runs_once(tmp_path):
    copy_program(tmp_path, "launch/unguarded.py", "unguarded.py")
    code = "import unguarded, dlaunch, pickle\nclass Own: n = 4\n"
    code += "print(dlaunch.launch(lambda: pickle.loads(pickle.dumps(Own())).n))"
    assert run("-c", code, command=PYTHON, cwd=tmp_path).output == "unguarded ['0', '1']\n[4]\n"


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_ranks_end_with_their_caller(signum):
    with Job(program("launch/sleep_with_children.py"), command=PYTHON) as job:
        job.expect("running", 2)
        family = job.descendants()
        job.process.send_signal(signum)
        assert job.wait() == -signum
        eventually(lambda: not any(alive(member.pid) for member in family), 0 if signum == 2 else 10)


@pytest.mark.slow
def test_a_notebook_shows_the_output_and_the_cell_that_failed(tmp_path):
    needs.package("ipykernel")
    cells = [
        program("launch/notebook_cell.py").read_text(),
        "dlaunch.launch(lambda: work(int(os.environ['RANK']) + 1), 2)",
        "dlaunch.launch(work, args=(0,))",
    ]
    job = run(program("launch/run_notebook_cells.py"), *cells, command=PYTHON, cwd=tmp_path)
    assert "[1] hello" in job.stdout and "[7, 3]" in job.stdout
    assert "ZeroDivisionError" in job.stderr and "    return base // x" in job.stderr
