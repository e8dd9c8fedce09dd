"""Makes one stream of the events of all nodes, most of which say the same. No I/O."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict

from dlaunch.launcher import codec, events
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.steps import history
from dlaunch.launcher.steps.figures import JobProgress


class EventMerger:
    def __init__(self, view_id: str, host: str) -> None:
        self._view_id, self._host = view_id, host
        self._told: dict[str, Counter[int]] = defaultdict(Counter)  # how often each node has told each thing
        self._passed_on: Counter[int] = Counter()
        self._samples: dict[str, events.Sampled] = {}
        self._topics: set[str] = set()
        self._is_running = False
        self.attempt = -1

    def merge(self, node_id: str, node_attempt: int, event: events.Event) -> events.Event | None:
        """None if it is not news. `node_attempt` is the last in which the node has run ranks."""
        if isinstance(event, events.Sampled):
            self._samples[node_id] = event
            return None
        if isinstance(event, events.Output | events.RanksStarted):
            return event
        if isinstance(event, events.Waiting):  # that a spare waits says nothing of the job
            return None if self._is_running and node_attempt < self.attempt else event
        if isinstance(event, events.Notice) and event.topic:
            is_news = event.topic not in self._topics
            self._topics.add(event.topic)
            return event if is_news else None
        key = hash(codec.dumps(event))
        if isinstance(event, events.AttemptStarted):
            key, event = hash(event.attempt), dataclasses.replace(event, node_rank=None, ranks=[])
        self._told[node_id][key] += 1
        if self._told[node_id][key] <= self._passed_on[key]:
            return None
        self._passed_on[key] += 1
        if isinstance(event, events.Joined):
            self._is_running, self.attempt = True, max(self.attempt, event.attempt)
        elif isinstance(event, events.AttemptFailed):
            self._is_running = False
        return event

    def sample(self) -> events.Sampled:
        """The latest attempt's ranks on all nodes."""
        current = [each for each in self._samples.values() if each.view.attempt == self.attempt]
        ranks = [rank for each in current for rank in each.view.ranks]
        output = {rank: lines for each in current for rank, lines in each.output.items()}
        activity = current[0].view.activity if current else "starting"
        progress = max((each.view.progress for each in current), key=lambda p: p.steps, default=JobProgress())
        past = history.combined([each.view.history for each in self._samples.values() if each.view.history])
        view = NodeView(
            self._view_id, self._host, self.attempt, activity, ranks, progress=progress, history=past
        )
        return events.Sampled(view, output)
