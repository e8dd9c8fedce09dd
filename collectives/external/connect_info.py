"""Starting the job's store daemon, and what another rank needs in order to reach it."""

from __future__ import annotations

import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
from dataclasses import asdict, dataclass, field

from dlaunch.collectives import network
from dlaunch.collectives.errors import CommunicationError
from dlaunch.store import net

_MOST_ADDRESSES = 32
# Isolated, so that no file beside the user's script can stand in for a module.
_DAEMON = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from dlaunch.collectives.external.store_daemon import main; main()"
)


@dataclass(frozen=True)
class ConnectInfo:
    hosts: list[str]  # names and addresses of the daemon's node; which of them work depends on who asks
    store_port: int
    pmi_port: int
    run: str  # unique to this attempt
    token: str = field(repr=False)
    pmi_password: str = field(repr=False)  # not the token, since it travels in the clear

    @property
    def shm_prefix(self) -> str:
        return f"dlaunch-{self.run}-"

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> ConnectInfo:
        return cls(**json.loads(data))


def start_store_daemon(size: int, only_host: str) -> ConnectInfo:
    """It listens at `only_host`, or everywhere if that is empty."""
    lifeline, _held_until_exit = os.pipe()
    try:
        with net.listen(only_host, 0) as store, net.listen(only_host, 0) as pmi:
            info = ConnectInfo(
                [only_host] if only_host else _own_names(),
                store.getsockname()[1],
                pmi.getsockname()[1],
                run=secrets.token_hex(8),
                token=secrets.token_hex(16),
                pmi_password=secrets.token_hex(16),
            )
            descriptors = {"store": store.fileno(), "pmi": pmi.fileno(), "lifeline": lifeline}
            secret = {"token": info.token, "password": info.pmi_password}
            started = subprocess.run(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _DAEMON,
                    os.path.dirname(sys.modules["dlaunch"].__path__[0]),
                ],
                input=json.dumps({**descriptors, **secret, "size": size, "kvsname": info.shm_prefix}),
                text=True,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=list(descriptors.values()),
                start_new_session=True,  # a signal for the rank's group must leave the others their store
            )
    except OSError as error:
        raise CommunicationError(f"cannot start the process that serves the job's store: {error}") from None
    finally:
        os.close(lifeline)
    if started.returncode:
        raise CommunicationError(f"cannot start the process that serves the job's store: {started.stderr}")
    return info


def _own_names() -> list[str]:
    addresses = [
        ipaddress.ip_address(text) for texts in network.interface_addresses().values() for text in texts
    ]
    routable = [address for address in addresses if not (address.is_loopback or address.is_link_local)]
    routable.sort(key=lambda address: address.version)
    return [socket.gethostname(), *map(str, routable[:_MOST_ADDRESSES])]
