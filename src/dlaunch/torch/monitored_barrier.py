"""A barrier that names the ranks that do not come. All report to rank 0, which answers each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from time import monotonic

import torch

from dlaunch.collectives.errors import CommunicationError
from dlaunch.collectives.group import Group
from dlaunch.torch.work import Work

_LEAST_WAIT = 0.001  # to torch, zero is no limit

Post = Callable[[str, torch.Tensor, int], Work]  # send or recv, the tensor, the peer


class RanksAbsent(CommunicationError):
    def __init__(self, message: str, missing: Sequence[int]) -> None:
        super().__init__(message)
        self.missing = list(missing)  # in the job, for the verdict


def monitored_barrier(group: Group, post: Post, timeout: float, name_all: bool) -> None:
    """As in gloo, only rank 0 is held to `timeout`, so that the others do not fail before it can tell why."""
    absent = torch.zeros(group.size, dtype=torch.bool, device="cpu")
    if group.rank:
        post("send", absent[:0], 0).wait()
        post("recv", absent, 0).wait()
    else:
        deadline, peers = monotonic() + timeout, range(1, group.size)
        for peer, report in [(peer, post("recv", absent[:0], peer)) for peer in peers]:
            try:
                report.wait(timedelta(seconds=max(deadline - monotonic(), _LEAST_WAIT)))
            except CommunicationError:
                group.check_usable()
                absent[peer] = True
        answers = []
        for peer in peers:
            if absent[peer]:
                with suppress(CommunicationError):  # it may have ended
                    post("send", absent, peer)
            else:
                answers.append(post("send", absent, peer))
        for answer in answers:
            answer.wait()
    if ranks := absent.nonzero().view(-1).tolist():
        named = f"Ranks {', '.join(map(str, ranks))}" if name_all else f"Rank {ranks[0]}"
        raise RanksAbsent(  # in gloo's words, which scripts look for
            f"[Rank {group.rank}]: {named} failed to pass monitoredBarrier in {timeout * 1000:.0f} ms",
            [group.ranks[rank] for rank in ranks],
        )
