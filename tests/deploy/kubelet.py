"""Stands in for the nodes: runs each pod's command with its address, names and variables."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from typing import NamedTuple

from tests.deploy.kubernetes import NAMESPACE
from tests.support.job import LIMITS, ROOT
from tests.support.network import ip

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
NODE = "node-1"
IMAGE = LIMITS | {
    "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
}
# The network is made here, and the test links it to the others while the pod waits.
_CONTAINED = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_SET_UP = """
echo; read -r address name hosts
ip link set lo up && ip address add $address/24 dev eth0 && ip link set eth0 up &&
hostname $name && mount --bind $hosts /etc/hosts && exec "$@" >&2
"""


def environment(pod, container):
    """The container's variables, with those from the downward API."""

    def field(path):
        value = pod
        for word, quoted in re.findall(r"(\w+)|'(.+)'", path):
            value = value.get(word or quoted, "")
        return value

    return {"KUBERNETES_SERVICE_HOST": "127.0.0.1"} | {
        each["name"]: each.get("value") or field(each["valueFrom"]["fieldRef"]["fieldPath"])
        for each in container["env"]
    }


class Running(NamedTuple):
    address: str
    process: subprocess.Popen


class Kubelet(contextlib.ExitStack):
    """For pods of one container, in a network with no way out. Each runs in `work`/SUBDOMAIN."""

    def __init__(self, cluster, work, on_change):
        super().__init__()
        self._cluster, self._work, self._on_change = cluster, work, on_change
        self._started, self._stop = {}, threading.Event()
        self._hosts = work / "hosts"

    def __enter__(self):
        self._hosts.write_text("127.0.0.1 localhost\n")
        ip("link add name pods type bridge")
        self.callback(ip, "link delete pods")
        ip("address add 192.0.2.1/24 dev pods")
        ip("link set pods up")
        self.callback(lambda: [self._end(each) for each in self._started.values()])
        (thread := threading.Thread(target=self._run)).start()
        self.callback(thread.join)
        self.callback(self._stop.set)
        return self

    def pods(self):
        return json.loads(self._cluster.api("GET", PODS))["items"]

    def logs(self):
        return "\n".join(f"{p.name}:\n{p.read_text()[-3000:]}" for p in self._work.glob("*.out"))

    def _run(self):
        before = None
        while not self._stop.wait(0.5):
            if (pods := self.pods()) != before:
                self._on_change(before := pods)
            for pod in pods:
                self._tend(pod)

    def _tend(self, pod):
        api, name = self._cluster.api, pod["metadata"]["name"]
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if "nodeName" not in pod["spec"]:
            binding = {"metadata": {"name": name}, "target": {"name": NODE}}
            api("POST", f"{PODS}/{name}/binding", binding)
            return
        running = self._started.get(name) or self._start(pod)
        if is_deleted:
            self._end(running)
        phase = {None: "Running", 0: "Succeeded"}.get(running.process.poll(), "Failed")
        if phase != pod["status"]["phase"]:
            status = {"phase": phase, "podIP": running.address}
            api("PATCH", f"{PODS}/{name}/status", {"status": status})
        if is_deleted:
            api("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def _start(self, pod):
        name, spec, number = pod["metadata"]["name"], pod["spec"], len(self._started) + 2
        address, host, subdomain = f"192.0.2.{number}", spec["hostname"], spec["subdomain"]
        others = [line for line in self._hosts.open() if host not in line.split()]
        with self._hosts.open("r+") as hosts:  # in place, since the pods have it mounted
            hosts.write("".join(others) + f"{address} {host}.{subdomain} {host}\n")
            hosts.truncate()
        (container,) = spec["containers"]
        env = environment(pod, container)
        words = container["command"] + container["args"]
        command = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words]
        with open(self._work / f"{name}.out", "wb") as log:
            process = subprocess.Popen(
                [*_CONTAINED, "sh", "-c", _SET_UP, "-", *command],
                cwd=self._work / subdomain,
                env=IMAGE | env | {"HOME": str(self._work)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._started[name] = Running(address, process)
        with process.stdin, process.stdout:
            process.stdout.readline()
            ip(f"link add pod{number} type veth peer name eth0 netns {process.pid}")
            ip(f"link set pod{number} master pods up")
            process.stdin.write(f"{address} {host} {self._hosts}\n".encode())
        return self._started[name]

    def _end(self, running):
        running.process.kill()
        running.process.wait()
