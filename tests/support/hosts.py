"""Pretend hosts: network, UTS, IPC and mount namespaces on a bridge that leads nowhere else.

They are as awkward as real ones: a host's own name resolves to 127.0.1.1, its first interface and its
default route are a dead end, and no two call their real interface the same.
"""

import contextlib
import subprocess
from pathlib import Path

from support import needs
from support.jobs import Job

_INTERFACES = ("eth1", "ens5", "bond0", "enp3s0")
# The hosts share a kernel, so UCX would take shared memory between them.
ONLY_TCP = {"UCX_TLS": "tcp,self", "OMPI_MCA_pml": "ob1"}


class Namespace:
    def __init__(self, folder):
        self.folder = folder
        # It ends when its stdin closes, so it cannot outlive the tests.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--ipc", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "cannot make namespaces"
        self.pid = self._holder.pid

    @property
    def wrap(self):
        """Put this in front of a command to run it here, in the cluster's folder, under the same pid."""
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--ipc",
            "--mount",
            "env",
            "-C",
            str(self.folder),
        ]

    def sh(self, script):
        done = subprocess.run([*self.wrap, "sh", "-ec", script], capture_output=True, text=True, timeout=30)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def close(self):
        self._holder.communicate()


class Host(Namespace):
    def __init__(self, folder, name, number):
        super().__init__(folder)
        self.name = name
        self.address, self.address6 = f"10.77.0.{number}", f"fd77::{number:x}"
        self.interface = _INTERFACES[number % len(_INTERFACES)]


class Cluster(contextlib.ExitStack):
    """`hosts` are node0, node1 and so on. `infra` is one more, for a store or a controller."""

    def __init__(self, size, folder):
        super().__init__()
        needs.root()
        for program in ("ip", "nft", "nsenter", "unshare"):
            needs.program(program)
        self.folder = Path(folder)
        self._switch = self._own(Namespace(folder))
        self._switch.sh("ip link add bridge0 type bridge; ip link set bridge0 up")
        self.hosts = [self._own(Host(folder, f"node{index}", index + 1)) for index in range(size)]
        self.infra = self._own(Host(folder, "infra", 250))
        for host in [*self.hosts, self.infra]:
            self._plug_in(host)

    def _own(self, namespace):
        self.callback(namespace.close)
        return namespace

    def _plug_in(self, host):
        others = [other for other in [*self.hosts, self.infra] if other is not host]
        names = ["127.0.0.1 localhost", "::1 localhost", f"127.0.1.1 {host.name}"]
        names += [f"{other.address} {other.name}" for other in others]
        self.hosts_file(host).write_text("\n".join(names) + "\n")
        host.sh(f"""
            hostname {host.name}
            mount --bind {self.hosts_file(host)} /etc/hosts
            mount -t tmpfs none /dev/shm
            mount -t sysfs none /sys
            ip link set lo up
            ip link add eth0 type veth peer name nowhere
            ip address add 172.31.0.2/24 dev eth0
            ip link set nowhere up
            ip link set eth0 up
            ip route add default dev eth0
            printf 'hosts: files\\npasswd: files\\ngroup: files\\n' > {self.folder}/.nsswitch-{host.name}
            mount --bind {self.folder}/.nsswitch-{host.name} /etc/nsswitch.conf
            ip link add {host.interface} type veth peer name to-{host.name} netns {self._switch.pid}
            ip address add {host.address}/24 dev {host.interface}
            ip address add {host.address6}/64 dev {host.interface} nodad
            ip link set {host.interface} up
        """)
        self._switch.sh(f"ip link set to-{host.name} master bridge0 up")

    def hosts_file(self, host):
        """That host's /etc/hosts. Rewrite it in place."""
        return self.folder / f".hosts-{host.name}"

    def launch(self, host, *args, **options):
        """Start `dlaunch ARGS` on a host. The job ends with the cluster at the latest."""
        return self.enter_context(Job(*args, wrap=host.wrap, **options))

    def launch_job(self, ranks_by_host, *args, port=29400, **options):
        """One job on the first hosts, whose ranks are numbered in their order."""
        shape = ["--nnodes", len(ranks_by_host), "--store", f"tcp://node0:{port}"]
        return [
            self.launch(self.hosts[node], *shape, "--node-rank", node, "--nproc", ranks, *args, **options)
            for node, ranks in enumerate(ranks_by_host)
        ]

    def filter(self, host, *rules):
        """Apply nftables rules to what arrives at a host. They drop in silence, as a dead link does."""
        chain = (
            "chain arriving { type filter hook input priority 0; iif lo accept; " + "; ".join(rules) + "; }"
        )
        host.sh(f"nft 'table inet faults {{ {chain}; }}'")

    def cut(self, one, other):
        self.filter(one, f"ip saddr {other.address} drop", f"ip6 saddr {other.address6} drop")
        self.filter(other, f"ip saddr {one.address} drop", f"ip6 saddr {one.address6} drop")

    def isolate(self, host):
        for other in [*self.hosts, self.infra]:
            if other is not host:
                self.cut(host, other)

    def throttle(self, one, other, rate="20mbit"):
        """Slow the link between two hosts, both ways, and none of their others."""
        needs.program("tc")
        for host, peer in ((one, other), (other, one)):
            device = f"dev {host.interface}"
            host.sh(f"""
                tc qdisc add {device} root handle 1: htb default 0
                tc class add {device} parent 1: classid 1:1 htb rate 100gbit quantum 60000
                tc qdisc add {device} parent 1:1 tbf rate {rate} burst 64kb latency 20ms
                tc filter add {device} parent 1: protocol ip u32 match ip dst {peer.address} flowid 1:1
            """)

    def heal(self):
        for host in [*self.hosts, self.infra]:
            host.sh("nft flush ruleset")
