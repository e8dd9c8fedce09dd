"""Lets a script bind its ROLE_PORT as it would any free port.

The agent holds the port, and Linux shares it only with a socket that has SO_REUSEADDR. That also lets a rank
that was restarted bind it while its old connections linger.
"""

from __future__ import annotations

import os
import sys

from ..after_import import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def share_on_import() -> None:
    if port := os.environ.get("ROLE_PORT"):
        after_import("socket", lambda: _share(sys.modules["socket"], port))


def _share(socket: Any, port: str) -> None:
    plain_bind = socket.socket.bind

    def bind(self: Any, address: Any, /) -> None:
        if isinstance(address, tuple) and len(address) > 1 and str(address[1]) == port:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        plain_bind(self, address)

    socket.socket.bind = bind
