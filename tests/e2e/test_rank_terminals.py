"""The ranks see the launcher's terminal."""

import hashlib
import os
import random
import re
import signal
import termios

import pexpect
import psutil
import pytest

from support import needs
from support.jobs import eventually, run, write_script
from support.programs import program
from support.sshd import Logins
from support.terminals import OnTerminal


def use_in_every_way(terminal):
    terminal.see_all("[0] terminals True True True (100, 30)", "[1] terminals False True True (100, 30)")
    terminal.setwinsize(40, 90)
    resized = (f"[{rank}] \x1b[31mresized\x1b[0m 90" for rank in (0, 1))
    terminal.see_all(*resized, "[0] key: ", "[1] no keyboard b''")
    terminal.send("hunter2\r")
    terminal.see("[0] secret of 7")
    terminal.answer("[0] name: ", "bo\x7fe\rtyped\rahead")
    terminal.sendeof()
    terminal.see("[0] name BE", "[0] lines ['typed', 'ahead']", "[0] raw")
    eventually(lambda: not terminal.modes[3] & termios.ISIG)
    terminal.sendintr()
    terminal.see(r"[0] got b'\x03'")
    terminal.answer("[0] edit: ", "world\x01hello ")
    terminal.see("[0] edited hello world", "[0] outlived")
    assert terminal.finish() == 0
    assert "hunter2" not in terminal.shown


@pytest.mark.parametrize("preload", ["none", "decimal"])
def test_ranks_use_a_terminal_as_without_a_launcher_and_logs_stay_plain(tmp_path, preload):
    options = ["--nproc", 2, "--preload", preload, "--log-dir", tmp_path]
    with OnTerminal(*options, program("terminal/interactive.py")) as terminal:
        use_in_every_way(terminal)
    (log,) = tmp_path.glob("*/*/rank-1.log")
    assert b"resized 90\n" in log.read_bytes() and not re.search(b"[\r\x1b]", log.read_bytes())


def test_so_they_do_over_ssh_where_a_pipe_reaches_rank_0_too(make_cluster):
    cluster = make_cluster(2)
    env, hosts = cluster.enter_context(Logins(cluster)).env, ["--hosts", "node0,node1"]
    with OnTerminal(*hosts, program("terminal/interactive.py"), wrap=cluster.infra.wrap, env=env) as terminal:
        use_in_every_way(terminal)

    source = """
        import hashlib, os, sys, time
        print("up")
        while not os.path.exists("go"):
            time.sleep(0.01)
        print(hashlib.md5(sys.stdin.buffer.read()).hexdigest())
        """
    data = random.Random(0).randbytes(5 << 20)
    (cluster.folder / "data").write_bytes(data)
    with open(cluster.folder / "data", "rb") as stdin:
        job = cluster.launch(
            cluster.infra, *hosts, write_script(cluster.folder, source), env=env, stdin=stdin
        )
        job.expect("up", 2)
        assert os.lseek(stdin.fileno(), 0, os.SEEK_CUR) == 0
        (cluster.folder / "go").touch()
        assert job.wait() == 0, job.output
    assert f"[0] {hashlib.md5(data).hexdigest()}" in job.stdout
    assert f"[1] {hashlib.md5(b'').hexdigest()}" in job.stdout

    # A rank that reads nothing leaves the loop its lines; the second takes the rest.
    loop = 'printf "true\\ncat\\nrest\\n" | while read word; do "$@" $word; done'
    wrap = [*cluster.infra.wrap, "sh", "-c", loop, "sh"]
    assert run("--hosts", "node0", "sh", "-c", "sleep 0.2; $0", wrap=wrap, env=env).stdout == "rest\n"


@pytest.mark.parametrize(
    ("redirect", "terminals"), [(">out 2>&1", "True False"), ("</dev/null >out", "False False")]
)
def test_a_secret_is_asked_on_the_terminal_wherever_the_streams_go(tmp_path, redirect, terminals):
    with OnTerminal(program("terminal/secret.py"), redirect=redirect, cwd=tmp_path) as terminal:
        terminal.answer("key: ", "hunter2")
        assert terminal.finish() == 0
    assert "hunter2" not in terminal.shown
    assert (tmp_path / "out").read_text().endswith(f"secret of 7 {terminals}\n")


def test_a_shell_asks_for_a_secret_in_each_attempt_and_lines_typed_ahead_stay_apart():
    script = """
        read -s -p "secret$TORCHELASTIC_RESTART_COUNT: " word </dev/tty; echo
        [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 1
        stty sane && echo ready && head -1 >/dev/null && head -1 | tr a-z A-Z
        echo "length ${#word}" >&2
        """
    with OnTerminal("--max-restarts", 1, "bash", "-c", script) as terminal:
        terminal.answer("secret0: ", "hunter2")
        terminal.answer("secret1: ", "hunter22")
        terminal.answer("ready", "one\rtwo")
        terminal.see("TWO\r\n")
        assert terminal.finish() == 0
    assert "length 8" in terminal.shown
    assert "hunter" not in terminal.shown and "secret1: length" not in terminal.shown


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_the_terminal_is_restored_however_the_job_ends(signum):
    with OnTerminal(program("terminal/secret.py"), wrap=["sh", "-c", '"$@"; read line', "sh"]) as terminal:
        terminal.see("key: ")
        assert terminal.modes != terminal.usual_modes
        (launcher,) = psutil.Process(terminal.pid).children()
        launcher.send_signal(signum)
        eventually(lambda: terminal.modes == terminal.usual_modes)


def test_a_bar_fits_behind_its_prefix_and_a_killed_rank_leaves_the_cursor_on(tmp_path):
    source = """
        import os, tqdm
        if os.environ["RANK"] == "1":
            for _ in tqdm.trange(3):
                pass
            print("\\x1b[?25lhidden")
            os.kill(os.getpid(), 9)
        """
    with OnTerminal("--nproc", 2, write_script(tmp_path, source)) as terminal:
        assert terminal.finish() == 137
    assert len(re.search(r"\[1\] 100%\|█+\| 3/3 \[.*?\]", terminal.shown)[0]) == 99
    assert "\x1b[?25h" in terminal.shown.partition("hidden")[2]


def test_a_prompt_outranks_a_standing_bar_and_no_pager_waits_in_a_rank_without_keys(tmp_path):
    source = """
        import os, sys, time
        if os.environ["RANK"] == "0":
            print("\\rbar 1/3", end="", file=sys.stderr)
            while not os.path.exists("ask"):
                time.sleep(0.01)
            print("go on? ", end="")
            input()
        else:
            while not os.path.exists("speak"):
                time.sleep(0.01)
            os.system("echo spoken | $PAGER")
        """
    script, env = write_script(tmp_path, source), {"PAGER": "false"}
    with OnTerminal("--nproc", 2, script, env=env, cwd=tmp_path) as terminal:
        terminal.see("[0] bar 1/3")
        (tmp_path / "ask").touch()
        terminal.see("[0] go on? ")
        (tmp_path / "speak").touch()
        terminal.see("[1] spoken", "[0] go on? ")
        assert terminal.expect([pexpect.TIMEOUT, "bar"], timeout=0.3) == 0
        terminal.send("\r")
        assert terminal.finish() == 0


def test_a_job_goes_on_with_pipes_when_pseudo_terminals_run_out(tmp_path):
    needs.root()
    few = 'mount -t devpts -o newinstance,max=1 none /dev/pts && exec "$@"'
    source = "import os\nprint(os.isatty(1), os.isatty(2), input() if os.environ['RANK'] == '0' else '')"
    script = write_script(tmp_path, source)
    with OnTerminal("--nproc", 2, script, wrap=["unshare", "-m", "sh", "-c", few, "sh"]) as terminal:
        terminal.answer("the rest get pipes", "typed")
        assert terminal.finish() == 0
    assert "[0] True False typed" in terminal.shown and "[1] False False" in terminal.shown


def test_half_a_secret_is_shown_neither_by_another_ranks_debugger_nor_after_its_failure(tmp_path):
    source = """
        import getpass, os, time
        if os.environ["RANK"] == "0":
            print("secret of", len(getpass.getpass("key: ")))
            while not os.path.exists("again"):
                time.sleep(0.01)
            getpass.getpass("another: ")
        for name, act in ("stop", breakpoint), ("fail", lambda: os._exit(3)):
            while not os.path.exists(name):
                time.sleep(0.01)
            act()
        """
    wrap = ["sh", "-c", '"$@"; echo "status $?"; read line; echo "next: $line."', "sh"]
    script = write_script(tmp_path, source)
    with OnTerminal("--nproc", 2, script, wrap=wrap, cwd=tmp_path) as terminal:
        terminal.see("key: ")
        terminal.send("hunt")
        (tmp_path / "stop").touch()
        terminal.answer("once you have answered rank 0", "er2")
        terminal.answer("[1] (Pdb) ", "c")
        (tmp_path / "again").touch()
        terminal.see("another: ")
        terminal.send("hunt")
        (tmp_path / "fail").touch()
        terminal.answer("status 3", "ls")
        assert terminal.finish() == 0
    assert "secret of 7" in terminal.shown and "next: ls." in terminal.shown and "hunt" not in terminal.shown
