"""Gives the gloo of Paddle 2's parameter server the interface that reaches the other nodes.

It has no setting for one, and takes the address of the host's name, which is often a loopback address.
"""

from __future__ import annotations

import os
import sys

from ..after_import import after_import

_MODULE = "paddle.distributed.fleet.base.role_maker"


def choose_interface_on_import() -> None:
    if "TRAINING_ROLE" in os.environ and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
        after_import(_MODULE, lambda: _choose(interface.partition(",")[0]))


def _choose(interface: str) -> None:
    if gloo := getattr(sys.modules[_MODULE], "Gloo", None):
        gloo._iface = property(lambda _: interface, lambda *_: None)  # each instance sets it to ""
