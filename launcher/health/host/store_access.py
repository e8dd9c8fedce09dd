"""The job's store, as this host reaches it."""

from __future__ import annotations

import os
import statistics
import time

from dlaunch.launcher.health.host.probes import Reading
from dlaunch.launcher.health.host.report import Setting
from dlaunch.store import DlaunchError, Store, StoreDenied, StoreError, StoreUnavailable, connect
from dlaunch.store.address import StoreAddress

_PATIENCE = 3.0
_TRIPS = 5
_SLOW_TRIP = 0.5  # agents post once a second


def store(setting: Setting) -> Reading:
    if not setting.store:
        return Reading("skip", "a job of one node starts its own")
    patience = min(_PATIENCE, setting.time_limit / 3)
    try:
        address = StoreAddress.parse(setting.store)  # printed without its password
    except DlaunchError as error:
        return Reading("fail", str(error), "give --store as tcp://HOST:PORT or redis://HOST:PORT")
    try:
        with connect(setting.store, token=setting.token, timeout=patience) as connected:
            trip = _round_trip(connected, patience)
    except StoreDenied as error:
        fix = "give every node the store's token, by --token-file or DLAUNCH_TOKEN"
        return Reading("fail", str(error), "correct the password in the URL" if address.redis else fix)
    except StoreUnavailable as error:
        fixes = {
            "refused": "start the store (dlaunch store serve), or correct the port in --store",
            "unresolvable": f"give --store an address, or add {address.host} to /etc/hosts",
        }
        fix = fixes.get(error.reason, f"open port {address.port} of {address.host} to this host")
        return Reading("fail", str(error), fix)
    except StoreError as error:
        return Reading("fail", str(error), "see the store's log; it must accept writes and keep them")
    detail = f"{address} lets this host in; a round trip takes {trip * 1000:.2f} ms"
    if trip > _SLOW_TRIP:
        return Reading("warn", detail, "put the store on a host that is nearer or less busy")
    return Reading("ok", detail)


def _round_trip(connected: Store, patience: float) -> float:
    key, value = f"health/{os.urandom(8).hex()}", os.urandom(16)
    connected.set(key, value)
    trips = []
    for _ in range(_TRIPS):
        began = time.perf_counter()
        if connected.get(key, patience) != value:
            raise StoreError("the store returned another value than it was given")
        trips.append(time.perf_counter() - began)
    connected.delete(key)
    return statistics.median(trips)
