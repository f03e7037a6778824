"""A real control plane: etcd, the API server, and the controllers of Jobs and of JobSets."""

import base64
import contextlib
import http.client
import json
import secrets
import ssl
import subprocess

import yaml

from tests.support.servers import TOOLS
from tests.support.waiting import free_port, wait_for

HOME = TOOLS / "kubernetes"
NAMESPACE = "research"


class Kubernetes(contextlib.ExitStack):
    """It has no nodes: `Kubelet` runs the pods."""

    def __init__(self, folder):
        super().__init__()
        assert (HOME / "built").exists(), "`make test-kubernetes` installs Kubernetes"
        self.folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self._servers = []
        self.env = {"PATH": f"{HOME / 'bin'}:/usr/bin:/bin", "HOME": str(folder)}
        self.env["KUBECONFIG"] = str(folder / "kubeconfig")

    def __enter__(self):
        try:
            self._write_credentials()
            self._start_api_server()
            self.run("kubectl", "create", "--filename", HOME / "crds")
            self.run("kubectl", "wait", "crd", "--all", "--for=condition=established")
            for name in (NAMESPACE, "monitoring"):
                self.run("kubectl", "create", "namespace", name)
        except BaseException:
            self.close()
            raise
        return self

    def attempt(self, *command, input=None, **env):
        options = {"cwd": self.folder, "capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(command, env=self.env | env, input=input, **options)

    def run(self, *command, **options):
        result = self.attempt(*command, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def apply(self, *objects):
        self.run("kubectl", "apply", "--filename=-", input=yaml.safe_dump_all(objects))

    def get(self, kinds, *flags):
        return json.loads(self.run("kubectl", "get", kinds, "--output=json", *flags))["items"]

    def api(self, method, path, body=None):
        """Far cheaper than kubectl. Returns None if the server refuses."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=self._tls)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.read() if response.status < 300 else None

    def start_controllers(self):
        self._start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            "--controllers=job-controller,garbage-collector-controller",
            "--leader-elect=false",
            "--secure-port=0",
        )
        port = free_port()
        config = {
            "apiVersion": "config.jobset.x-k8s.io/v1alpha1",
            "kind": "Configuration",
            "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(self.folder)},
            "internalCertManagement": {"enable": False},
            "leaderElection": {"leaderElect": False},
            "metrics": {"bindAddress": "0"},
            "health": {"healthProbeBindAddress": "0"},
        }
        (self.folder / "jobset.yaml").write_text(yaml.safe_dump(config))
        self._start("jobset", "--config=jobset.yaml")
        self._until(lambda: "Serving webhook server" in self._log("jobset"), "jobset")
        webhooks = list(yaml.safe_load_all((HOME / "jobset-webhooks.yaml").read_text()))
        authority = base64.b64encode((self.folder / "tls.crt").read_bytes()).decode()
        for hook in (hook for each in webhooks for hook in each["webhooks"]):
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": authority}
        self.apply(*webhooks)

    def _write_credentials(self):
        request = "openssl req -x509 -nodes -newkey rsa:2048 -keyout tls.key -out tls.crt"
        self.run(*request.split(), "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
        self._tls = ssl.create_default_context(cafile=self.folder / "tls.crt")
        (self.folder / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": "tls.crt"}
        context = {"cluster": "test", "user": "test", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def _start_api_server(self):
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        urls = [f"--{flag}-client-urls={etcd}" for flag in ("listen", "advertise")]
        self._start("etcd", *urls, f"--listen-peer-urls={peers}")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={self._port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--disable-admission-plugins=ServiceAccount",
        )
        self._until(lambda: self.api("GET", "/readyz"), "kube-apiserver")

    def _start(self, program, *flags):
        with open(self.folder / f"{program}.log", "wb") as log:
            server = subprocess.Popen(
                [program, *flags], cwd=self.folder, env=self.env, stdout=log, stderr=log
            )
        self._servers.append(server)
        self.callback(server.wait)
        self.callback(server.kill)

    def _log(self, program):
        return (self.folder / f"{program}.log").read_text()

    def _until(self, ready, program):
        def check():
            for server in self._servers:
                assert server.poll() is None, self._log(server.args[0])[-4000:]
            with contextlib.suppress(OSError):
                return ready()

        wait_for(check, lambda: self._log(program)[-4000:], 180, 0.5)
