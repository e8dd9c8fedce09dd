"""`--metrics` on real jobs."""

import contextlib
import re
import socket
import sys

import psutil
import pytest

import dlaunch
from support import scrapes
from support.jobs import Job, eventually, run, write_script
from support.programs import copy_program


class Scraper:
    """Every scrape checks that no counter has gone down."""

    def __init__(self, job):
        (self.address,) = scrapes.addresses(job)
        self.job, self.last = job, {}

    def wait_for(self, least):
        eventually(lambda: self._reaches(least), 60, lambda: f"{least} in {self.last}\n{self.job.output}")

    def _reaches(self, least):
        before, self.last = self.last, scrapes.parse(scrapes.fetch(self.address))
        assert all(self.last[key] >= value for key, value in before.items() if "_total" in key)
        return all(self.last.get(key, -1) >= value for key, value in least.items())


def test_metrics_follow_a_job_through_restarts_beside_stuck_scrapers(tmp_path):
    script = copy_program(tmp_path, "control/steps_until_told.py")
    options = ("--nproc", 2, "--max-restarts", 1, "--job-id", "scraped", "--metrics", 0)
    with Job(*options, script, cwd=tmp_path) as job, contextlib.ExitStack() as stack:
        scraper = Scraper(job)
        host, port = scraper.address.split(":")
        assert host == "127.0.0.1"
        for sent in [b"", b"GET /metr", b"GET / HTTP/1.0\r\n\r\n", b"\xff\x00 nonsense\r\n\r\n"] * 10:
            stack.enter_context(socket.create_connection((host, port))).sendall(sent)
        scraper.wait_for({"steps_total": 20, "commits_total": 2, "rank_waiting_ratio 0": 0})
        seen = scraper.last
        assert seen.items() >= {"nodes": 1, "world_size": 2, "running": 1, "attempt": 1}.items()
        assert 5 * seen["commits_total"] <= seen["commit_step"] <= seen["steps_total"]
        assert seen["step_seconds"] > 0.019 and seen["store_keys"] > 0
        scrapes.check(scrapes.fetch(scraper.address))
        for child in job.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                assert int(port) not in [each.laddr.port for each in child.net_connections("tcp")]

        (tmp_path / "fail").touch()
        scraper.wait_for({"restarts_total exception": 1, "attempt": 2})
        scraper.wait_for({"steps_total": scraper.last["steps_total"] + 10})
        run("restart", "scraped")
        scraper.wait_for({"restarts_total planned": 1, "attempt": 3})
        scraper.wait_for({"steps_total": scraper.last["steps_total"] + 10})
        seen = scraper.last
        assert sum(value for key, value in seen.items() if key.startswith("restarts")) == 2
        assert seen["steps_total"] >= seen["step"] + seen["steps_redone_total"]
        (tmp_path / "done").touch()
        assert job.wait() == 0 and "nonsense" not in job.output


@pytest.mark.parametrize("nodes", [(), ("--hosts", "localhost,localhost")], ids=["one", "listed"])
def test_a_taken_port_is_refused_before_any_rank_starts(tmp_path, nodes):
    script = write_script(tmp_path, "print('started')")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = run(*nodes, script, env={"DLAUNCH_METRICS": str(port)}, expect=2)
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in job.stderr
    assert "started" not in job.stdout and "Traceback" not in job.stderr


def test_listed_nodes_on_one_host_take_consecutive_ports_over_ipv6(tmp_path):
    script = write_script(tmp_path, "import signal; print('ready'); signal.pause()")
    with Job(
        "--hosts", "localhost,localhost", "--metrics", f"[::1]:{(port := two_free_ports())}", script
    ) as job:
        job.expect("ready", 2)
        assert scrapes.addresses(job, 2) == [f"[::1]:{port}", f"[::1]:{port + 1}"]
        first, second = (scrapes.parse(scrapes.fetch(each)) for each in scrapes.addresses(job, 2))
    assert first["nodes"] == second["nodes"] == 2 and first["steps_total"] == 0
    assert "store_keys" in first and "store_keys" not in second and second["store_heartbeats_total"] > 0


def two_free_ports():
    """Below those that the kernel hands out, so that no other test is given one meanwhile."""
    for port in range(19400, 19500, 2):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for each in (port, port + 1):
                stack.enter_context(socket.create_server(("::1", each), family=socket.AF_INET6))
            return port
    raise AssertionError("no two ports are free")


def test_each_call_of_launch_serves_metrics_and_lets_the_port_go():
    address = f"[::1]:{two_free_ports()}"
    for _ in range(2):
        (text,) = dlaunch.launch(scrapes.fetch, 1, (address,), env={"DLAUNCH_METRICS": address})
        assert scrapes.parse(text)["world_size"] == 1


def test_a_job_without_the_option_loads_nothing_of_it(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "dlaunch"]
    imported = run(write_script(tmp_path, "pass"), command=command).stderr
    assert "launcher.agent.runtime" in imported and not re.search("prometheus|launcher.metrics", imported)
