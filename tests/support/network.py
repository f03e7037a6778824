"""Two "nodes": network namespaces with their own host names. It needs root.

The ranks talk over a link between the two. Each node has a second link to this namespace, for
Prometheus, so that either can be cut alone.
"""

import contextlib
import subprocess
from ipaddress import ip_address

from tests.support.job import Job
from tests.support.waiting import free_port

_FOR_BENCHMARKS = ip_address("198.18.0.0")  # RFC 2544: never a real network's


def ip(command):
    result = subprocess.run(["ip", *command.split()], capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"ip {command}: {result.stderr}"


class TwoNodes(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        unique = free_port()
        self._names = [f"hang{unique}{letter}" for letter in "ab"]
        self._subnets = [_FOR_BENCHMARKS + unique % 8192 * 8 + 4 * node for node in (0, 1)]
        self.targets = [f"{subnet + 2}:9464" for subnet in self._subnets]

    def __enter__(self):
        with contextlib.ExitStack() as made:
            for name, subnet in zip(self._names, self._subnets, strict=True):
                ip(f"netns add {name}")
                made.callback(ip, f"netns delete {name}")
                ip(f"link add {name} type veth peer name metrics netns {name}")
                made.callback(ip, f"link delete {name}")
                ip(f"address add {subnet + 1}/30 dev {name}")
                ip(f"link set {name} up")
                ip(f"-n {name} address add {subnet + 2}/30 dev metrics")
            ip("link add ranks netns {} type veth peer name ranks netns {}".format(*self._names))
            for node, name in enumerate(self._names):
                ip(f"-n {name} address add 192.0.2.{node + 1}/24 dev ranks")
                for link in ("lo", "metrics", "ranks"):
                    ip(f"-n {name} link set {link} up")
            self.push(made.pop_all())
        return self

    def cut(self, node, *links):
        """Without a reset or any other word to the far side, as when a cable is pulled."""
        for link in links:
            ip(f"-n {self._names[node]} link set {link} down")

    def start(self, folder, script, env=None, ranks_a_node=1):
        """One job on both nodes: under torchrun or, with one rank a node, as srun starts it."""
        return [
            self.enter_context(
                self._job(folder / f"node-{letter}", script, env, ranks_a_node, node)
            )
            for node, letter in enumerate("ab")
        ]

    def _job(self, folder, script, env, ranks, node):
        named = f'hostname {folder.name} && exec "$@"'
        prefix = [
            "ip",
            "netns",
            "exec",
            self._names[node],
            "unshare",
            "--uts",
            "sh",
            "-c",
            named,
            "-",
        ]
        env = {
            "GLOO_SOCKET_IFNAME": "ranks",
            "OTEL_EXPORTER_PROMETHEUS_HOST": str(self._subnets[node] + 2),
            "OTEL_EXPORTER_PROMETHEUS_PORT": "9464",
            **(env or {}),
        }
        if ranks == 1:
            env |= {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500"}
            env |= {"RANK": str(node), "WORLD_SIZE": "2"}
            return Job(folder, script, 1, "python", env, prefix=prefix)
        meeting = [
            "--nnodes=2",
            f"--node-rank={node}",
            "--master-addr=192.0.2.1",
            "--master-port=29500",
        ]
        return Job(folder, script, ranks, env=env, launcher_args=meeting, prefix=prefix)
