"""Time the TCP store beside torch's TCPStore and Redis: one get, and an id broadcast plus a barrier.

Each server has a process of its own, and is reached over loopback through its usual Python client. The same
threads, a fixed number to a process, are the clients of all three, and check every value. dlaunch's
go through their node's relay. A real job then counts the packets that nodes of two sizes send to the store.

Prints Markdown tables, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import resource
import statistics
import sys
from typing import NamedTuple

import psutil
from measure import JOBS, machine, positive, program, table
from rendezvous import OVER_LINEAR, hear, nudge, start_store, started
from results import Row, headline, report

SERVERS = {"dlaunch": "tcp", "TCPStore": "c10d", "Redis": "redis"}
CLIENTS_PER_PROCESS = 64
RANKS_PER_NODE = 8  # as in jobs/agents.py
GET_REPEATS = 7
CPU_SHARE = 0.25
SMALL_NODE, LARGE_NODE = 2, 16


class Cost(NamedTuple):
    seconds: float
    mebibytes: float  # what the server has gained, with all clients still connected
    cpu_seconds: float  # the server's, for a round


def measure(clients: int, repeats: int) -> dict[str, Cost]:
    print(f"measuring {clients} clients", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        servers = {name: start_store(stack, kind) for name, kind in SERVERS.items()}
        watched = {name: psutil.Process(process.pid) for name, (process, _) in servers.items()}
        before = {name: one.memory_info().rss for name, one in watched.items()}
        addresses = json.dumps({name: address for name, (_, address) in servers.items()})
        numbers = map(str, (clients, CLIENTS_PER_PROCESS, repeats))
        player = stack.enter_context(
            started(sys.executable, str(JOBS / "store_clients.py"), addresses, *numbers)
        )
        hear(player)
        cpu_before = {name: sum(one.cpu_times()[:2]) for name, one in watched.items()}
        nudge([player])
        result = json.loads("".join(hear(player)))
        cpu = {name: sum(one.cpu_times()[:2]) - cpu_before[name] for name, one in watched.items()}
        gained = {name: one.memory_info().rss - before[name] for name, one in watched.items()}
        player.communicate()
    return {
        name: Cost(
            statistics.median(took for who, took in result["turns"] if who == name),
            gained.get(name, 0) / (1 << 20),
            cpu.get(name, 0) / result["rounds"],
        )
        for name in dict(result["turns"])
    }


def count_packets() -> dict[int, float]:
    """In a round, by the node's ranks. It is one job, whose first node has only the rank that publishes."""
    print("counting packets", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        url = start_store(stack, "tcp")[1]
        job = [program("dlaunch"), "--nnodes", "3", "--store", url, "--no-auth", "--job-id", "packets"]
        script = [str(JOBS / "store_packets.py"), url.rpartition(":")[2]]
        nodes = {
            ranks: stack.enter_context(
                started(*job, "--node-rank", str(place), "--nproc", str(ranks), *script)
            )
            for place, ranks in enumerate((1, SMALL_NODE, LARGE_NODE))
        }
        packets = json.loads(hear(nodes[1])[-1])
        if any(node.wait() for node in nodes.values()):
            sys.exit("the job that counts packets failed")
    if packets.keys() - {str(node.pid) for node in nodes.values()}:
        sys.exit("a rank has talked to the store by itself")
    return {ranks: packets[str(node.pid)] for ranks, node in nodes.items()}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def speed_row(case: str, costs: dict[str, Cost]) -> Row:
    ours, torch, redis = (costs[name].seconds for name in SERVERS)
    peers = f"TCPStore: {duration(torch)}; Redis: {duration(redis)}"
    ratios = f"{torch / ours:.2f}x and {redis / ours:.2f}x as fast"
    return Row(case, duration(ours), peers, ratios, "", True)


def cpu_row(size: int, costs: dict[str, Cost]) -> Row:
    ours, torch, redis = (costs[name].cpu_seconds for name in SERVERS)
    case = f"The server's CPU time, {size:,} ranks on {-(-size // RANKS_PER_NODE):,} nodes"
    peers, share = f"TCPStore: {duration(torch)}; Redis: {duration(redis)}", ours / torch
    return Row(
        case, duration(ours), peers, f"{share:.2f}x TCPStore's", f"at most {CPU_SHARE}x", share <= CPU_SHARE
    )


def packets_row(packets: dict[int, float]) -> Row:
    large, small = packets[LARGE_NODE], packets[SMALL_NODE]
    case, peer = f"Packets from a node of {LARGE_NODE} ranks", f"A node of {SMALL_NODE}: {small:.1f}"
    return Row(case, f"{large:.1f}", peer, f"{large / small:.2f}x", "at most 2x", large <= 2 * small)


def growth_rows(costs: dict[int, dict[str, Cost]]) -> list[Row]:
    few, many = min(costs), max(costs)
    limit, rows = OVER_LINEAR * many / few, []
    for index, what in enumerate(["Time", "The server's memory"]):
        growth = {name: costs[many][name][index] / max(costs[few][name][index], 1e-9) for name in SERVERS}
        ours = growth.pop("dlaunch")
        peers = "; ".join(f"{name}: {ratio:.1f}x" for name, ratio in growth.items())
        case, linear = f"{what}, {many:,} clients over {few:,}", f"{ours * few / many:.2f}x linear"
        rows.append(Row(case, f"{ours:.1f}x", peers, linear, f"at most {OVER_LINEAR}x", ours <= limit))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="*", type=positive, default=[256, 4096])
    parser.add_argument("--repeats", type=positive, default=2, help="for the most clients; fewer get more")
    options = parser.parse_args()
    if 1 in options.clients:
        parser.error("a broadcast needs 2 clients or more")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    gets = measure(1, GET_REPEATS)
    costs = {
        clients: measure(clients, round(options.repeats * (max(options.clients) / clients) ** 0.5))
        for clients in options.clients
    }
    direct = {**gets, "dlaunch": gets["direct"]}
    rows = [
        speed_row("One get, by a client of the store", direct),
        speed_row("One get, through a relay", gets),
    ]
    rows += [speed_row(f"Broadcast and barrier, {size:,} clients", cost) for size, cost in costs.items()]
    if costs:
        rows.append(cpu_row(max(costs), costs[max(costs)]))
    rows.append(packets_row(count_packets()))
    if len(costs) > 1:
        rows += growth_rows(costs)
    headline(
        "One get, through a relay", "torch's TCPStore", gets["TCPStore"].seconds / gets["dlaunch"].seconds
    )
    if costs:
        most = costs[max(costs)]
        case = f"The store's CPU time for a broadcast and barrier, {max(costs):,} ranks"
        headline(case, "torch's TCPStore", most["TCPStore"].cpu_seconds / most["dlaunch"].cpu_seconds)
    print(f"{machine('torch', 'redis', 'hiredis')}.")
    print(f"{CLIENTS_PER_PROCESS} clients to a process; medians of interleaved turns.\n")
    status = report(rows)
    gains = [[f"{size:,}", *(f"{costs[size][name].mebibytes:.2f} MiB" for name in SERVERS)] for size in costs]
    print("\n" + table(["The server's gain in memory, by clients", *SERVERS], gains))
    return status


if __name__ == "__main__":
    sys.exit(main())
