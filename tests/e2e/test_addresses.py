"""Addresses as people give them, and firewalls, on pretend hosts."""

import re
import sys

from support.jobs import run
from support.programs import program

MEET, DIAL = program("addresses/meet.py"), program("addresses/dial.py")
SHOW = program("environment/show.py")
REAL, OTHER, PUBLIC = "10.77.0.1", "10.77.0.2", "203.0.113.9"
# The hosts share a kernel, so UCX would take shared memory between them.
OVER_TCP = {"UCX_TLS": "tcp,self"}
FREE_PORTS = "tcp dport 32768-60999 tcp flags syn / syn,ack"


def start(cluster, lines, *command, **options):
    return [
        cluster.launch(host, "--nnodes", 2, *line.split(), *command, **options)
        for host, line in zip(cluster.hosts, lines, strict=True)
    ]


def finish(jobs, status=0):
    assert [job.wait() for job in jobs] == [status] * len(jobs), "".join(job.output for job in jobs)
    return jobs


def static(address, rank, port=29500):
    return f"--master_addr {address} --master_port {port} --node_rank {rank}"


def by_rank(address, port=29500):
    return [static(address, rank, port) for rank in (0, 1)]


def listening(host):
    return set(re.findall(r"(\S+:\d+) ", host.sh("ss -Hltn")))


def test_node_0_serves_whatever_it_calls_itself(make_cluster):
    cluster = make_cluster(2)
    c10d = "--rdzv_backend c10d --rdzv_conf is_host={} --rdzv_endpoint {}:PORT".format
    second = static(REAL, 1, "PORT")
    cases = [  # node 0's line, node 1's, and MASTER_ADDR on node 0
        *[(static(name, 0, "PORT"), second, name) for name in ("::1", "0.0.0.0", "node0", "172.31.0.2")],
        (f"--master_addr {PUBLIC} --master_port PORT", second, REAL),
        ("--rdzv_endpoint localhost:PORT --node_rank 0", second, "localhost"),
        (c10d(1, "unknown.invalid"), c10d("no", "node0"), REAL),
        ("--master 127.0.0.1:PORT --rank 0", f"--master {REAL}:PORT --rank 1", REAL),
        ("--store 127.0.0.1:PORT --node-rank 0", "--store node0:PORT --node-rank 1", REAL),
        ("--store unknown.invalid:PORT --node-rank 0", "--store node0:PORT", REAL),
    ]
    names = "$RANK $MASTER_ADDR $GLOO_SOCKET_IFNAME ${PADDLE_MASTER%:*} ${PADDLE_CURRENT_ENDPOINT%:*}"
    command = "--no-prefix", "--no-python", "sh", "-c", f"echo {names}"
    pairs = [
        start(cluster, [line.replace("PORT", str(20000 + 2 * n)) for line in case[:2]], *command)
        for n, case in enumerate(cases)
    ]
    for case, (first, other) in zip(cases, map(finish, pairs), strict=True):
        assert first.stdout.split() == ["0", case[2], cluster.hosts[0].interface, REAL, REAL], case
        assert other.stdout.split() == ["1", REAL, cluster.hosts[1].interface, REAL, OTHER], case


def test_mpi_commits_and_restarts_work_through_a_service_that_forwards_one_port(make_cluster):
    cluster = make_cluster(2)
    forward = f"ip daddr {PUBLIC} tcp dport 29501 dnat to {REAL}"
    masquerade = f"ip daddr {REAL} tcp dport 29501 snat to {OTHER}"
    cluster.hosts[1].sh(f"""nft 'table ip service {{
        chain leaving {{ type nat hook output priority -100; {forward}; }}
        chain left {{ type nat hook postrouting priority 100; {masquerade}; }}
    }}'""")
    pod = {"PET_NNODES": "2", "PET_MASTER_ADDR": PUBLIC, "PET_MAX_RESTARTS": "1", **OVER_TCP}
    jobs = finish(
        [
            cluster.launch(host, MEET, "die", env={**pod, "PET_NODE_RANK": str(rank)})
            for rank, host in enumerate(cluster.hosts)
        ]
    )
    for job, host, master in zip(jobs, cluster.hosts, (REAL, PUBLIC), strict=True):
        assert f"met: 6 {master} {host.interface} {REAL} {OTHER}" in job.stdout
        assert "resuming after step" in job.stderr and "cannot copy" not in job.stderr
        assert "a firewall blocks" not in job.stderr


def test_node_0_finds_another_machines_store_and_so_a_rival(make_cluster):
    cluster = make_cluster(2)
    line = "--store infra:29400 --job-id j --node-rank {}"
    first = cluster.launch(cluster.hosts[0], "--nnodes", 2, *line.format(0).split(), SHOW)
    first.expect("must let node0 reach TCP port 29400 of infra")
    cluster.launch(cluster.infra, "store", "serve")
    first.expect("1 of 2 nodes here")
    assert not listening(cluster.hosts[0])
    finish([first, cluster.launch(cluster.hosts[1], "--nnodes", 2, *line.format(1).split(), SHOW)])
    for job in finish(start(cluster, [static(REAL, 0)] * 2, SHOW), 2):
        assert "--node-rank 0 is claimed by both" in job.stderr


def test_who_listens_beyond_loopback_and_who_is_let_in(make_cluster):
    cluster = make_cluster(2)
    host, sleep = cluster.hosts[0], ("--no-python", "sh", "-c", "echo started; exec sleep 100")
    alone = cluster.launch(host, *static("127.0.0.1", 0).split(), *sleep)
    own_store = cluster.launch(host, "--store", "127.0.0.1:20000", "--node-rank", 0, *sleep)
    unguarded = cluster.launch(
        host, "--nnodes", 2, "--store", "127.0.0.1:20001", "--node-rank", 0, "--no-auth", *sleep
    )
    for job in (alone, own_store):
        job.expect("started")
    unguarded.expect("listens on loopback only")
    assert {place.rpartition(":")[0] for place in listening(host)} - {"[::1]"} == {"127.0.0.1"}

    line = ("--nnodes", 2, "--job-id", "j", "--store")
    first = cluster.launch(host, *line, "localhost:20002", "--node-rank", 0, *sleep)
    stranger = cluster.launch(
        cluster.hosts[1], *line, "node0:20002", *sleep, env={"DLAUNCH_TOKEN": "another"}
    )
    assert stranger.wait() == 125 and "refused the token" in stranger.stderr
    second = cluster.launch(cluster.hosts[1], *line, "node0:20002", *sleep)
    for job in (first, second):
        job.expect("started")
    run("stop", "j", wrap=cluster.hosts[1].wrap)  # two addresses in the records, and one job
    finish([first, second], 143)


def test_nodes_that_each_name_themselves_say_so_while_they_wait_and_at_the_end(make_cluster):
    cluster = make_cluster(2)
    c10d = "--rdzv_backend c10d --rdzv_endpoint localhost:20004 --rdzv_conf is_host="
    lines = [
        (static(REAL, 0, 20000), static(OTHER, 1, 20000)),
        (f"{c10d}1", f"{c10d}0"),
        ("--store localhost:20006", "--store localhost:20006 --node-rank 1"),
    ]
    jobs = [job for pair in lines for job in start(cluster, pair, "--join-timeout", 6, SHOW)]
    for job in finish(jobs, 124):
        waiting, _, verdict = job.stderr.partition("failed")
        assert all("If each node names itself, each waits alone: give" in text for text in (waiting, verdict))
    assert (
        f"node1 is node 1, yet it serves the store, since --master_addr names this machine itself ({OTHER})"
        in jobs[1].stderr
    )
    assert "must let the other nodes reach TCP port 20001 of node0" in jobs[0].stderr


def test_a_job_runs_once_a_blocked_port_is_open_and_without_those_that_it_does_not_need(make_cluster):
    cluster, other = make_cluster(2), make_cluster(2)
    cluster.filter(cluster.hosts[0], "tcp dport 20001 drop", "tcp dport 20003 reject")
    other.filter(other.hosts[0], "tcp dport { 8000, 29500 } drop", f"{FREE_PORTS} reject")
    dropped, rejected = (start(cluster, by_rank(REAL, port), SHOW) for port in (20000, 20002))
    running = start(other, by_rank("node0"), DIAL, 8000)
    dropped[1].expect(f"{REAL} answers on port 20000 but not on 20001, so a firewall blocks that port")
    dropped[1].expect(
        f"let node1 reach TCP port 20001 of {REAL}: dlaunch needs it beside MASTER_PORT (20000)"
    )
    rejected[1].expect("a firewall rejects port 20003")
    cluster.heal()
    for job in running:
        job.expect("Open TCP ports 32768-60999 of node0 to node1")
        job.expect("warning: a firewall blocks TCP port 8000 from node1 to node0")
    other.heal()
    finish([*dropped, *rejected, *running])


def test_a_blocked_port_that_the_ranks_need_ends_the_job_with_its_name(make_cluster):
    behind_shell = "--max-restarts", 3, "--no-python", "sh", "-c", '"$@"; exit', "sh", sys.executable, DIAL
    free = "Open TCP ports 32768-60999 of node"
    cases = [
        ("tcp dport 29500 drop", (*behind_shell, "MASTER_PORT"), "Open TCP port 29500 of node0 to node1"),
        ("tcp dport 29500 reject with tcp reset", (*behind_shell, "MASTER_PORT"), "That is MASTER_PORT"),
        (f"{FREE_PORTS} reject", (*behind_shell, "JAX_COORDINATOR_ADDRESS"), "Paddle's and JAX's ranks meet"),
        (f"{FREE_PORTS} drop", (MEET,), free),
        (f"{FREE_PORTS} reject", (MEET,), free),
    ]
    pairs = []
    for rule, command, _ in cases:
        cluster = make_cluster(2)
        for host in cluster.hosts:
            cluster.filter(host, rule)
        pairs.append(start(cluster, by_rank("node0"), *command, env=OVER_TCP))
    for (*_, words), jobs in zip(cases, pairs, strict=True):
        for job in jobs:
            assert job.wait() != 0 and "attempt 2" not in job.stderr
            verdict = job.stderr.partition("job default failed")[2]
            assert re.search(r"a firewall blocks TCP port \d+ from node. to node.", verdict), job.stderr
            assert words in verdict
