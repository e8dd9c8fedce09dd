"""When a member was last in touch with the store and with the coordinator, and so whose silence it is."""

from __future__ import annotations

from dlaunch.launcher.rendezvous.messages import RendezvousConfig

_NO_ANSWER = "no answer from the store"


class Contact:
    def __init__(self, config: RendezvousConfig, now: float) -> None:
        self.config = config  # at the present pace
        self.was_answered = False  # by any coordinator
        self.heard = self._stored = now  # from the coordinator, and from the store
        self.store_trouble = _NO_ANSWER

    def reached_store(self, now: float) -> None:
        if now - self._stored > 2 * self.config.heartbeat_interval:
            self.heard = now  # we were out of touch ourselves, so the leader's silence proves nothing
        self._stored, self.store_trouble = now, _NO_ANSWER

    def deadlines(self) -> list[float]:
        return [self.heard + self._patience(), self._stored + self.config.node_timeout]

    def store_is_silent(self, now: float) -> bool:
        return now >= self._stored + self.config.node_timeout

    def leader_is_silent(self, now: float) -> bool:
        """And our statuses do reach the store."""
        interval = self.config.heartbeat_interval
        is_unanswered = self._stored > max(self.heard + interval / 2, now - 1.5 * interval)
        return now >= self.heard + self._patience() and is_unanswered

    def _patience(self) -> float:
        """A leader that has never answered is probably the trace of a killed job."""
        return self.config.node_timeout if self.was_answered else 2 * self.config.heartbeat_interval
