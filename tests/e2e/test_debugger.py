"""A debugger on any rank: on the launcher's terminal, or through `dlaunch debug`."""

import json
import re
import subprocess
import sys

import pexpect
import pytest

from support import needs
from support.jobs import Job, eventually, run, write_script
from support.programs import program
from support.sshd import Logins
from support.terminals import OnTerminal

BREAK_ON_RANK_1 = """
    import os
    answer = 41 + int(os.environ["RANK"])
    if os.environ["RANK"] == "1":
        breakpoint()
    print("done", answer)
    """


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def take_turns(terminal, folder):
    terminal.expect(r"\[([12])\] \(Pdb\) ")
    first = int(terminal.match[1])
    prompt, other = f"[{first}] (Pdb) ", 3 - first
    (folder / "speak").touch()
    eventually((folder / "spoken").exists)
    terminal.send("x answ\x01\x04p\x05\t\r")
    terminal.see(f"[{first}] {41 + first}")
    terminal.answer(prompt, "\x1b[A + 100")
    terminal.see(f"[{first}] {141 + first}", prompt)
    terminal.send("half a line")
    terminal.see("half a line")
    terminal.sendintr()
    terminal.see("--KeyboardInterrupt--", prompt)
    terminal.send("answer = 7\rn\r")
    terminal.see(f"[{first}] stepped 7", prompt)
    assert "meanwhile" not in terminal.shown and f"[{other}] (Pdb)" not in terminal.shown
    terminal.send("c\r")
    terminal.answer(f"[{other}] (Pdb) ", "p answer")
    terminal.see(f"[{other}] {41 + other}")
    terminal.answer(f"[{other}] (Pdb) ", "c")
    assert terminal.finish() == 0
    assert all(text in terminal.shown for text in ("[0] meanwhile", f"[{first}] done 7", f"[{other}] done"))


def test_ranks_take_turns_with_line_editing_while_other_output_waits(tmp_path):
    with OnTerminal("--nproc", 3, "--preload", "pdb", program("debugger/turns.py")) as terminal:
        take_turns(terminal, tmp_path)


def test_so_they_do_across_hosts_where_a_barrier_raises_no_alarm(make_cluster):
    needs.package("torch")
    cluster = make_cluster(2)
    where = {"wrap": cluster.infra.wrap, "env": cluster.enter_context(Logins(cluster)).env}
    with OnTerminal("--hosts", "node0:2,node1", program("debugger/turns.py"), **where) as terminal:
        take_turns(terminal, cluster.folder)

    limits = ["--stall-warn", 2, "--step-timeout", 4]
    with OnTerminal(
        "--hosts", "node0,node1", *limits, program("debugger/in_barrier.py"), **where
    ) as terminal:
        terminal.answer("[1] (Pdb) ", "up")
        terminal.answer("[1] (Pdb) ", "p step * 21")
        terminal.see("[1] 42", "[1] (Pdb) ")
        assert terminal.expect([pexpect.TIMEOUT, "."], timeout=6) == 0
        terminal.send("c\r")
        assert terminal.finish() == 0
    assert "[0] done" in terminal.shown and "[1] done" in terminal.shown


@pytest.mark.parametrize(("keys", "status"), [("q\r", 1), ("\x04", 1), ("\x03\x03", 130)])
def test_leaving_a_prompt_ends_the_job_and_the_other_prompts(tmp_path, keys, status):
    with OnTerminal("--nproc", 2, write_script(tmp_path, "breakpoint()\nprint('went' + ' on')")) as terminal:
        terminal.see("(Pdb) ")
        terminal.send(keys)
        assert terminal.finish() == status
    assert len(set(re.findall(r"\[\d\] \(Pdb\)", terminal.shown))) == 1
    assert not any(text in terminal.shown for text in ("went on", "killing", "in pass_on"))


def test_a_thread_gets_a_prompt_and_the_others_output_reaches_the_log(tmp_path):
    with OnTerminal("--nproc", 2, "--log-dir", "logs", program("debugger/thread.py")) as terminal:
        terminal.answer("[1] (Pdb) ", "p item")
        terminal.see("[1] 42", "(Pdb) ")
        (tmp_path / "speak").touch()
        terminal.answer("[1] main thread", "c")
        assert terminal.finish() == 0
    assert next(tmp_path.glob("logs/*/*/rank-1.log")).read_text() == "main thread\nloaded 42\n"


@pytest.mark.parametrize(
    ("options", "how"),
    [(["--post-mortem"], "one"), (["--post-mortem"], "all"), ([], "hook"), (["--post-mortem"], "except")],
)
def test_the_cause_keeps_its_prompt_beyond_the_grace(options, how):
    grace = 0 if options else 2
    with OnTerminal("--nproc", 2, "--grace", grace, *options, program("debugger/raises.py"), how) as terminal:
        terminal.expect(r"\[(\d)\] \(Pdb\) ")
        rank = terminal.match[1]
        if how in ("one", "hook"):
            assert terminal.expect([pexpect.TIMEOUT, "killing"], timeout=3) == 0
        terminal.send("p batch\r")
        terminal.see(f"[{rank}] 42")
        terminal.answer("(Pdb) ", "c")
        assert terminal.finish() == 1
    assert terminal.shown.count("is at a post-mortem prompt") == 1 and "killing" not in terminal.shown
    assert re.search(f"failed: rank {rank} on .* raised ValueError: bad batch", terminal.shown)


@pytest.mark.parametrize("how", ["hook-exits", "hook-aborts", "hook"])
def test_no_hook_ends_the_cause_before_its_prompt_and_ctrl_c_there_shows_no_traceback_of_ours(how):
    with OnTerminal("--nproc", 2, "--post-mortem", program("debugger/raises.py"), how) as terminal:
        terminal.answer("[1] (Pdb) ", "p batch")
        terminal.see("[1] 42", "[1] (Pdb) ")
        terminal.send("\x03\x03")
        assert terminal.finish() == 130
    assert "prompts.py" not in terminal.shown and "Error in sys.excepthook" not in terminal.shown


def test_another_ranks_failure_waits_for_the_prompt_that_a_user_is_at(tmp_path):
    source = """
        import os, time
        if os.environ["RANK"] == "1":
            breakpoint()
            time.sleep(600)
        while not os.path.exists("fail"):
            time.sleep(0.01)
        raise KeyError
        """
    with OnTerminal("--nproc", 2, "--grace", 0, write_script(tmp_path, source)) as terminal:
        terminal.answer("(Pdb) ", "where")
        terminal.see("(Pdb) ")
        (tmp_path / "fail").touch()
        terminal.answer("ends when rank 1 continues", "p 6 * 7")
        terminal.answer("[1] 42", "c")
        assert terminal.finish() == 1
    assert "raised KeyError" in terminal.shown and "runner.py" not in terminal.shown


def test_without_a_terminal_a_rank_waits_for_dlaunch_debug_with_the_token(tmp_path, closed_port):
    script, store = write_script(tmp_path, BREAK_ON_RANK_1), f"tcp://127.0.0.1:{closed_port}"
    node = ["--nnodes", 2, "--store", store, "--job-id", "j"]
    stranger = {"HOME": str(tmp_path / "elsewhere"), "DLAUNCH_TOKEN": "wrong"}
    env = {"DLAUNCH_TOKEN": "right"}
    with (
        Job(*node, "--node-rank", 0, script, env=env) as first,
        Job(
            *node, "--node-rank", 1, "--no-python", "sh", "-c", f"{sys.executable} {script}; true", env=env
        ) as second,
    ):
        for job in (first, second):
            job.expect("dlaunch debug j --rank 1")
        assert "(Pdb)" not in run("debug", "j", "--store", store, env=stranger, expect=125).output
        assert "has no rank 5" in run("debug", "--rank", 5, expect=2).stderr
        ranks = json.loads(run("status", "--json").stdout)["job"]["ranks"]
        assert ranks[1]["state"] == "debugger"

        (tmp_path / "commands").write_text("answer += 1\np answer")
        with open("commands") as commands:
            piped = run("debug", "--store", store, env={**stranger, **env}, stdin=commands)
        assert "[1] 43\n" in piped.stdout and "still waits" in piped.stderr
        with OnTerminal("debug") as forgotten:
            forgotten.see("[1] (Pdb) ")
            with OnTerminal("debug", "j", "--rank", 1) as terminal:
                forgotten.see("is now in another shell")
                assert forgotten.finish() == 0
                terminal.see("[1] 43")
                terminal.send("n\r")
                terminal.see("done 43", "--Return--")
                terminal.answer("[1] (Pdb) ", "c")
                assert terminal.finish() == 0
        assert (first.wait(), second.wait()) == (0, 0)
    assert "done 43" in second.stdout


def test_an_open_store_gives_a_prompt_only_with_the_nodes_record(tmp_path, closed_port):
    store = ["--store", f"tcp://127.0.0.1:{closed_port}", "--no-auth"]
    with Job("--nproc", 2, *store, "--post-mortem", program("debugger/raises.py"), "one") as job:
        job.expect("waits at a post-mortem prompt")
        refused = run("debug", *store, env={"HOME": str(tmp_path / "elsewhere")}, expect=125)
        assert "gives no prompt" in refused.stderr
        with OnTerminal("debug") as terminal:
            terminal.answer("[1] (Pdb) ", "p batch")
            terminal.see("[1] 42")
            run("stop")
            assert terminal.finish() == 0
        assert job.wait() == 1


def test_a_forgotten_prompt_ends_the_job_and_pythonbreakpoint_is_respected(tmp_path):
    script, options = write_script(tmp_path, BREAK_ON_RANK_1), ["--nproc", 2, "--debug-timeout", 0.5]
    job = run(*options, "--max-restarts", 2, script, expect=124)
    assert re.search(r"failed: rank 1 on .* waited 0.5s at a breakpoint \(job.py:\d\)", job.stderr)
    assert "done 42" not in job.stdout and "attempt 2" not in job.stderr

    job = run(*options, "--max-restarts", 1, "--post-mortem", program("debugger/raises.py"), "one", expect=1)
    assert "nobody attached" in job.stderr.partition("attempt 2")[2] and "ValueError" in job.stderr
    assert "post-mortem" not in job.stderr.partition("attempt 2")[0]

    assert "done 42" in run(*options, script, env={"PYTHONBREAKPOINT": "0"}).stdout
    assert "[1] \n[1] done" in run(*options, "--env", "PYTHONBREAKPOINT=print", script).stdout.replace(
        "[0] done 41\n", ""
    )


def test_commands_on_stdin_drive_rank_0_and_their_end_quits(tmp_path):
    script = write_script(
        tmp_path, "name = input()\nbreakpoint()\nprint('end')\nbreakpoint()\nprint('never')"
    )
    with Job(script, stdin=subprocess.PIPE) as job:
        job.process.stdin.write(b"me\np name\nc\n")
        job.process.stdin.close()
        assert job.wait() == 1
    assert "(Pdb) 'me'\n(Pdb) end\n" in job.stdout and "BdbQuit" in job.stderr
