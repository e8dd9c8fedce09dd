"""Where a fault strikes. Each phase brings the job there, and keeps it there while the fault is fired.

A phase yields a function to call once the fault has fired. That names the phase which the job was really in.
"""

import contextlib
import re
import time

from train import OWN_BYTES

# How long a node's own values take over a throttled link. It is well under the stall timeout.
TRANSFER_SECONDS = 1.5
# Nothing but a part of a commit queues this much on a socket.
QUEUED_BYTES = 16 << 10


@contextlib.contextmanager
def rendezvous(job, ranks, random):
    yield lambda: "rendezvous"


@contextlib.contextmanager
def starting(job, ranks, random):
    if not job.let_go(ranks):  # the last fault cost no restart
        with training(job, ranks, random) as confirm:
            yield confirm
        return
    job.bide(random.uniform(0, 0.2))
    yield lambda: "starting"


@contextlib.contextmanager
def training(job, ranks, random):
    job.await_training(ranks)
    job.bide(random.uniform(0, 0.2))
    yield lambda: "training"


@contextlib.contextmanager
def commit(job, ranks, random):
    """Some ranks have written one of their two parts. The others may have finished."""
    job.await_training(ranks)
    with _holding(job, ranks, random, "commit"):
        yield lambda: "commit"


@contextlib.contextmanager
def copy(job, ranks, random):
    """A node's own values are on their way to the next node."""
    job.await_training(ranks)
    links = [link for link in _ring(job, ranks) if job.store_host not in link]
    with _transferring(job, ranks, *random.choice(links)) as is_under_way:
        yield lambda: "copy" if is_under_way() else "training"


@contextlib.contextmanager
def restore(job, ranks, random):
    """A new node is fetching its ranks' values, or else some ranks have loaded only a few of theirs."""
    if job.is_let_go(ranks) or not job.has_stable_commit():
        with starting(job, ranks, random) as confirm:
            yield confirm
        return
    # In an elastic job the values may have moved since.
    link = next((link for link in _ring(job, ranks) if link[0] is job.empty and not job.is_elastic), None)
    if link and job.store_host not in link:
        with _transferring(job, ranks, link[1], link[0], owner=link[0]) as is_under_way:
            yield lambda: "fetch" if is_under_way() else "starting"
    else:
        with _holding(job, ranks, random, "restore"):
            yield lambda: "restore"


@contextlib.contextmanager
def _holding(job, ranks, random, phase):
    held = random.sample(ranks, random.randint(1, len(ranks)))
    files = [job.folder / f"hold-{phase}-{rank.pid}" for rank in held]
    for file in files:
        file.touch()
    job.let_go(ranks)
    # One is enough: a rank that has passed a commit waits for those that are held in it.
    job.until(lambda: any(job.has_said(rank, f"held in {phase}") for rank in held), f"a rank held in {phase}")
    yield
    for file in files:
        file.unlink()


def _ring(job, ranks):
    """Each host, with the one that keeps its copies."""
    by_name = {host.name: host for host in job.cluster.hosts}
    hosts = list(dict.fromkeys(by_name[rank.host] for rank in ranks))
    return list(zip(hosts, [*hosts[1:], hosts[0]], strict=True))


@contextlib.contextmanager
def _transferring(job, ranks, sender, receiver, owner=None):
    size = OWN_BYTES * sum(rank.host == (owner or sender).name for rank in ranks)
    rate = int(size / TRANSFER_SECONDS)

    def queued():
        listing = sender.sh(f"ss -Htn state established dst {receiver.address}")
        return max(map(int, re.findall(r"^\d+ +(\d+)", listing, re.MULTILINE)), default=0)

    def earliest_end():
        now, waiting = time.monotonic(), queued()
        # A fetch happens only once, and on a busy machine it may pass between two looks.
        if owner and all(job.has_resumed(rank) for rank in ranks):
            return now
        # A copy comes again, so one that is nearly through is passed over.
        return now + waiting / rate if waiting > QUEUED_BYTES * (1 if owner else 4) else None

    job.cluster.throttle(sender, receiver, f"{rate}bps")
    job.let_go(ranks)
    end = job.until(earliest_end, f"a transfer from {sender.name} to {receiver.name}")
    yield lambda: time.monotonic() < end
    time.sleep(0.3)  # so that the agents react while the link is still slow
    for host in (sender, receiver):
        host.sh(f"tc qdisc del dev {host.interface} root")


WITH_RANKS = [starting, training, commit, copy, restore, restore]  # a restore is often not to be had
