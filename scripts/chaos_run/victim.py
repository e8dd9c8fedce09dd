"""The job under attack: its hosts, store and agents, and what can be seen of it from outside."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from support.hosts import Cluster
from support.jobs import eventually, run
from support.redis import RedisServer

TRAIN = Path(__file__).with_name("train.py")
NPROC = {"node0": 1, "node1": 2, "node2": 1}
TCP_PORT = 29400
DEADLINE = 60
POLL_PAUSE = 0.03  # leaves the processor to the jobs


class Rank(NamedTuple):
    pid: int
    number: int
    world_size: int
    restarts: int
    master_port: int
    host: str


class Victim(contextlib.ExitStack):
    """`store` is redis, served or embedded."""

    def __init__(self, folder, store, nnodes, every, node_timeout):
        super().__init__()
        self.folder, self._kind, self._nnodes, self._node_timeout = folder, store, nnodes, node_timeout
        self._every, self.is_elastic = every, ":" in nnodes
        self.last_lost = None  # the host that has been lost since the last stable commit
        self.empty = None  # the host whose node has had no chance to restore
        self._copy_warnings = 0  # by the last stable commit
        self.agents = {}  # by host; a host whose node is down has none
        self._launched = []
        self._suspects = []  # patterns of the verdicts that faults may still cause
        self._judged = {}
        # The hosts share a kernel, so without UCX_TLS, UCX would bypass the links.
        self._env = {"UCX_TLS": "tcp,self", "DLAUNCH_TOKEN": os.urandom(16).hex(), "HOME": str(folder)}
        self._env["PYTHONDONTWRITEBYTECODE"] = ""  # or else every start compiles
        self._env |= {"XDG_CACHE_HOME": str(folder / "cache"), "FULL_SIZE": str(sum(NPROC.values()))}

    def set_up(self):
        self.cluster = cluster = self.enter_context(Cluster(len(NPROC), self.folder))
        self.callback(self._keep_output)
        self.store_host = cluster.hosts[0] if self._kind == "embedded" else cluster.infra
        self.store_port, self._url = TCP_PORT, f"tcp://{self.store_host.address}:{TCP_PORT}"
        self.mortal = [host for host in cluster.hosts if host is not self.store_host]
        self._redis = None
        if self._kind == "redis":
            self._redis = self.enter_context(RedisServer(self.folder, cluster.infra))
            self.store_port, self._url = self._redis.port, self._redis.url
        elif self._kind == "served":
            self._launch(cluster.infra, "store", "serve").expect("tcp://")

    def _launch(self, host, *args):
        # Linux may share the processor by session, and each rank has its own.
        return self.cluster.launch(host, *args, env=self._env, start_new_session=True)

    def _keep_output(self):
        for number, (host, agent) in enumerate(self._launched):
            (self.folder / f"agent-{number}-{host.name}.log").write_text(agent.output)

    def mend(self):
        """Start a node on each host that has none."""
        options = ["--store", self._url, "--job-id", "chaos", "--nnodes", self._nnodes]
        options += ["--max-restarts", 10_000, "--grace", 0.5, "--last-call", 0.5]
        # A lost node stalls its peers too, and is to be found first.
        options += ["--node-timeout", self._node_timeout, "--stall-timeout", 1.5 * self._node_timeout]
        for host in self.cluster.hosts:
            if host not in self.agents:
                command = [*options, "--nproc", NPROC[host.name], TRAIN, self._every]
                agent = self._launch(host, *command)
                self.agents[host] = agent
                self._launched.append((host, agent))

    def start_replacement(self):
        """For the lost node, as far as the rendezvous."""
        self.mend()
        address = self.last_lost.address
        self.until(lambda: any(address in peer for peer in self.store_peers()), "the replacement's join")

    def let_go(self, ranks):
        """Let them make their State. False if they may already."""
        if self.is_let_go(ranks):
            return False
        self.empty = None
        for rank in ranks:
            (self.folder / f"go-{rank.pid}").touch()
        return True

    def demote(self, ranks):
        """Their attempt is about to fail. Meanwhile they spin in MPI, and would starve the other jobs."""
        for rank in ranks:
            with contextlib.suppress(OSError):  # it has ended, or the kernel does not schedule by session
                os.setpriority(os.PRIO_PROCESS, rank.pid, 10)
                Path(f"/proc/{rank.pid}/autogroup").write_text("10")

    # Watching

    def is_let_go(self, ranks):
        return (self.folder / f"go-{ranks[0].pid}").exists()

    def has_stable_commit(self):
        return any(self.folder.glob("stable-*"))

    def lacks_copies(self):
        """No node may be lost if one has warned of this, or if the first commit may have been cut short."""
        if self._judged and not self.has_stable_commit():
            return True
        return self._count_copy_warnings() > self._copy_warnings

    def _count_copy_warnings(self):
        return sum(agent.stderr.count("cannot copy commits") for _, agent in self._launched)

    def has_said(self, rank, words):
        return any(f"{words} {rank.pid}\n" in agent.stdout for agent in self.agents.values())

    def has_resumed(self, rank):
        return any(f"resumed {rank.pid} " in agent.stdout for agent in self.agents.values())

    def last_blamed(self):
        """The host of the rank that was the last failure's cause, if a rank was."""
        found = re.search(
            r"ranks? [^;]*? on (node\d)", self._judged.get(max(self._judged, key=int, default=""), "")
        )
        return found and found[1]

    def store_peers(self, option=""):
        listing = self.store_host.sh(f"ss -Htn {option} state established sport = :{self.store_port}")
        return {line.split()[-1] for line in listing.splitlines()}

    def until(self, condition, what):
        """Meanwhile no node may end, and no attempt fail, unless a fault accounts for it."""

        def met():
            self._judge_verdicts()
            for host, agent in self.agents.items():
                assert agent.process.poll() is None, f"{host.name} ended by itself:\n{agent.stderr[-2000:]}"
            return condition() or time.sleep(POLL_PAUSE)

        return eventually(met, DEADLINE, what)

    def _judge_verdicts(self):
        for agent in self.agents.values():
            for attempt, verdict in re.findall(r"attempt (\d+) failed: (.*)\n", agent.stderr):
                if attempt not in self._judged:
                    right = next((pattern for pattern in self._suspects if re.search(pattern, verdict)), None)
                    assert right, f"attempt {attempt} was blamed on {verdict!r}, not on {self._suspects}"
                    self._suspects.remove(right)
                    self._judged[attempt] = verdict
                assert self._judged[attempt] == verdict, f"nodes disagree on attempt {attempt}: {verdict}"

    def may_blame(self, pattern):
        """Allow one such verdict, until all nodes run again."""
        self._suspects.append(pattern)

    def await_verdict(self):
        self.until(lambda: not self._suspects, f"the verdict {self._suspects}")

    def await_ranks(self):
        """The ranks of an attempt on all hosts, whose restart count is the number of failures so far."""
        ranks = self.until(self._full_attempt, "an attempt on all hosts")
        self._suspects.clear()
        assert sorted(rank.number for rank in ranks) == list(range(len(ranks))), ranks
        return sorted(ranks, key=lambda rank: rank.number)

    def _full_attempt(self):
        ranks = [
            Rank(*map(int, words.split()), host.name)
            for host, agent in self.agents.items()
            for words in re.findall(r"started ([\d ]+)\n", agent.stdout)[-NPROC[host.name] :]
        ]
        size = sum(NPROC.values())
        current = [rank for rank in ranks if (rank.world_size, rank.restarts) == (size, len(self._judged))]
        return ranks if len(current) == size and len({rank.master_port for rank in ranks}) == 1 else None

    def await_training(self, ranks):
        self.let_go(ranks)
        self.until(lambda: all(self.has_said(rank, "training") for rank in ranks), "a stable commit")
        self.last_lost, self._copy_warnings = None, self._count_copy_warnings()

    def bide(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() >= end, "the end of a pause")

    def processes_on(self, host):
        network, found = os.readlink(f"/proc/{host.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):  # it has ended
                if process.pid != host.pid and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    found.append(process)
        return found

    def await_clean(self, host):
        eventually(lambda: not self.processes_on(host), 10, lambda: f"the end of {self.processes_on(host)}")
        left = os.listdir(f"/proc/{host.pid}/root/dev/shm")
        assert not left, f"left in /dev/shm on {host.name}: {left}"

    # Ending

    def finish(self):
        """Let the job end, and check its values and what it left. Returns its number of steps."""
        self.mend()
        ranks = self.await_ranks()
        self.await_training(ranks)
        (self.folder / "finish").touch()
        for host, agent in self.agents.items():
            assert agent.wait(DEADLINE) == 0, f"{host.name} failed at the end:\n{agent.stderr[-2000:]}"
        self._judge_verdicts()
        for host in self.cluster.hosts:
            self.await_clean(host)
        if self._redis:
            assert not (keys := self._redis.keys_without_expiry()), f"keys that never expire: {keys}"
        finals = self._finals(*self.agents.values())
        steps = finals[0][1]
        (calm := self.folder / "undisturbed").mkdir()
        wrap = [*self.cluster.hosts[0].wrap, "env", "-C", str(calm)]
        expected = self._finals(run("--nproc", len(ranks), TRAIN, steps, steps, wrap=wrap, env=self._env))
        assert finals == expected, f"the values are {finals}, and undisturbed {expected}"
        return int(steps)

    def _finals(self, *jobs):
        """Each rank's number, steps and digests. Its own values do not outlast a change of size."""
        found = re.findall(r"final (\d+) (\d+) (\w+) (\w+)\n", "".join(job.stdout for job in jobs))
        return sorted(final[:-1] if self.is_elastic else final for final in found)
