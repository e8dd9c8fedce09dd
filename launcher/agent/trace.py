"""Logs what the agent hears and does, for `-vv`."""

from __future__ import annotations

import logging

from dlaunch.launcher import events
from dlaunch.launcher.rendezvous.member_messages import Send, StatusStored
from dlaunch.launcher.rendezvous.messages import Order

_log = logging.getLogger("dlaunch.agent")
_HEARTBEATS = (Send, StatusStored, Order, events.Waiting, events.Notice)  # logged only when they change


class Trace:
    def __init__(self) -> None:
        self._logged: dict[type, object] = {}

    def __call__(self, verb: str, what: object) -> None:
        if what and _log.isEnabledFor(logging.DEBUG) and not isinstance(what, events.Sampled):
            if not (isinstance(what, _HEARTBEATS) and self._logged.get(type(what)) == what):
                _log.debug("%s %s", verb, what)
            self._logged[type(what)] = what
