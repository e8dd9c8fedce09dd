"""Asks Redis Sentinel which server is the master, and how many replicas could take its place."""

from __future__ import annotations

import contextlib
import math
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dlaunch.store.address import RedisSettings, SentinelSettings, StoreAddress
from dlaunch.store.errors import StoreDenied, StoreError, StoreUnavailable
from dlaunch.store.redis.connection import RedisConnection

Fields = Mapping[str, str]  # what a Sentinel says of one server

_ASK_SECONDS = 1.0
# A Sentinel pings every server each second. One that is cut off must miss its peers before its replicas.
_RECENT_MS, _REPLICA_SILENT_MS = 2000, 4000
# After the master counts as down: the vote, the promotion, and our finding out.
_SWITCH_SECONDS = 10.0


class Master(NamedTuple):
    host: str
    port: int
    replicas: int  # that must have a change before it is safe from a failover
    failover_seconds: float  # for which the loss of the master leaves the store out of reach
    is_certain: bool  # a Sentinel that would know of a failover has said so


def read_master(master: Fields, replicas: Sequence[Fields], peers: Sequence[Fields]) -> Master:
    """From one Sentinel's view."""
    has_majority = 2 * (1 + sum(map(_answers, peers))) > 1 + len(peers)
    is_certain = has_majority and "failover_in_progress" not in master["flags"]
    # A former master is listed at once, but has no master of its own until it is demoted.
    known = [replica for replica in replicas if replica["master-host"] != "?"]
    count = sum(_follows(replica, master) for replica in known) if is_certain else max(1, len(known))
    seconds = int(master["down-after-milliseconds"]) / 1000 + _SWITCH_SECONDS
    return Master(master["ip"], int(master["port"]), count, seconds, is_certain)


def _answers(server: Fields, within_ms: int = _RECENT_MS) -> bool:
    return int(server["last-ok-ping-reply"]) < within_ms


def _follows(replica: Fields, master: Fields) -> bool:
    """One that has lost a silent master, or has just been promoted, counts: it is about to take over."""
    is_loading = replica["role-reported"] == "slave" and replica["master-link-status"] != "ok"
    return _answers(replica, _REPLICA_SILENT_MS) and not (is_loading and _answers(master))


class Sentinels:
    """Shared by a client's threads, without a lock: at worst several ask at once."""

    def __init__(
        self,
        address: StoreAddress,
        settings: RedisSettings,
        sentinel: SentinelSettings,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._address, self._service, self._tls = address, sentinel.service, tls
        self._places = [address.of_server(*place) for place in sentinel.places]
        own = settings._replace(user=sentinel.user, password=sentinel.password, database=0)
        # Many sites give the Sentinels the servers' password, and many give them none.
        shared = [settings._replace(database=0)] if settings.password and not sentinel.password else []
        self._logins = [own, *shared]
        self._latest: tuple[float, Master | None] = (-math.inf, None)

    def master(self, max_age: float, closed: threading.Event) -> Master:
        """As a Sentinel has said within `max_age` seconds; or, if none answers any more, the last known."""
        (asked_at, last), now = self._latest, time.monotonic()
        if last and now - asked_at < max_age:
            return last
        try:
            found = self._find(closed)
        except StoreError:
            if last is None:
                raise
            found, now = last._replace(replicas=max(1, last.replicas), is_certain=False), time.monotonic()
        self._latest = now, found
        return found

    def _find(self, closed: threading.Event) -> Master:
        answers, places = list[Master](), self._places
        silences, refusals = list[StoreUnavailable](), list[StoreError]()
        for index, place in enumerate(places):
            try:
                answers.append(self._ask(place, closed))
            except StoreUnavailable as error:
                silences.append(error)
            except StoreError as error:
                refusals.append(error)
            if answers and answers[-1].is_certain:
                self._places = places[index:] + places[:index]
                return answers[-1]
        if answers:
            return answers[0]
        if refusals:
            raise refusals[0]
        raise StoreUnavailable(f"no Sentinel of {self._address} answers: {silences[0]}", silences[0].reason)

    def _ask(self, place: StoreAddress, closed: threading.Event) -> Master:
        for login in (logins := self._logins)[:-1]:
            with contextlib.suppress(StoreDenied):
                return self._ask_as(login, place, closed)
        found = self._ask_as(logins[-1], place, closed)
        self._logins = [logins[-1], *logins[:-1]]
        return found

    def _ask_as(self, login: RedisSettings, place: StoreAddress, closed: threading.Event) -> Master:
        with contextlib.closing(_SentinelConnection(place, login, self._tls, closed)) as connection:
            connection.open(_ASK_SECONDS)
            try:
                master, replicas, peers = (
                    connection.call([("SENTINEL", topic, self._service)], _ASK_SECONDS)
                    for topic in ("MASTER", "REPLICAS", "SENTINELS")
                )
            except OSError as error:
                raise StoreUnavailable(
                    f"{place} has not answered ({error.strerror})", "unreachable"
                ) from None
        return read_master(_fields(master), list(map(_fields, replicas)), list(map(_fields, peers)))


def _fields(reply: Sequence[bytes]) -> Fields:
    words = [word.decode(errors="replace") for word in reply]
    return dict(zip(words[::2], words[1::2], strict=True))


class _SentinelConnection(RedisConnection):
    def _greet(self, timeout: float) -> None:
        """A Sentinel runs no scripts."""

    def _explain_refusal(self, error: Exception, text: str) -> Exception | None:
        sentinel = f"the Sentinel at {self._address}"
        if "No such master" in text:
            return StoreError(f"{sentinel} watches no master of that name; see `SENTINEL MASTERS` there")
        if "unknown command" in text:
            return StoreError(f"{self._address} is a Redis server, not a Sentinel; those use port 26379")
        if self._is_refused_login(error, text) or self._lacks_rights(error, text):
            return StoreDenied(
                f"{sentinel} refused the login; check sentinel_username and sentinel_password in the URL, "
                "and that the user may run SENTINEL MASTER, REPLICAS and SENTINELS"
            )
        return None
