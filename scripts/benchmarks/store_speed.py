"""Time the TCP store beside torch's TCPStore and Redis: one get, and an id broadcast plus a barrier.

Each server has a process of its own, and is reached over loopback through its usual Python client. The same
threads, a fixed number to a process, are the clients of all three, and check every value.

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
from measure import JOBS, machine, positive, table
from rendezvous import OVER_LINEAR, hear, start_store, started
from results import Row, headline, report

SERVERS = {"dlaunch": "tcp", "TCPStore": "c10d", "Redis": "redis"}
CLIENTS_PER_PROCESS = 64
GET_REPEATS = 15


class Cost(NamedTuple):
    seconds: float
    mebibytes: float  # what the server has gained, with all clients still connected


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
        turns = json.loads("".join(hear(player)))
        gained = {name: one.memory_info().rss - before[name] for name, one in watched.items()}
        player.communicate()
    return {
        name: Cost(statistics.median(took for who, took in turns if who == name), gained[name] / (1 << 20))
        for name in SERVERS
    }


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def speed_row(case: str, costs: dict[str, Cost]) -> Row:
    ours, torch, redis = (costs[name].seconds for name in SERVERS)
    peers = f"TCPStore: {duration(torch)}; Redis: {duration(redis)}"
    ratios = f"{torch / ours:.2f}x and {redis / ours:.2f}x as fast"
    return Row(case, duration(ours), peers, ratios, "at least 1x TCPStore", ours <= torch)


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
    parser.add_argument("--clients", nargs="*", type=positive, default=[256, 1024, 4096])
    parser.add_argument("--repeats", type=positive, default=3, help="for the most clients; fewer get more")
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
    rows = [speed_row("One get", gets)]
    rows += [speed_row(f"Broadcast and barrier, {size:,} clients", cost) for size, cost in costs.items()]
    if len(costs) > 1:
        rows += growth_rows(costs)
    headline("One get from the store", "torch's TCPStore", gets["TCPStore"].seconds / gets["dlaunch"].seconds)
    if costs:
        most = costs[max(costs)]
        case = f"Broadcast and barrier, {max(costs):,} clients"
        headline(case, "torch's TCPStore", most["TCPStore"].seconds / most["dlaunch"].seconds)
    print(f"{machine('torch', 'redis', 'hiredis')}.")
    print(f"{CLIENTS_PER_PROCESS} clients to a process; medians of interleaved turns.\n")
    status = report(rows)
    gains = [[f"{size:,}", *(f"{one.mebibytes:.2f} MiB" for one in costs[size].values())] for size in costs]
    print("\n" + table(["The server's gain in memory, by clients", *SERVERS], gains))
    return status


if __name__ == "__main__":
    sys.exit(main())
