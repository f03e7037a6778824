"""The chart, the examples and the manual's recipes on a real API server: `make test-kubernetes`."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.kubelet import Kubelet
from tests.deploy.kubernetes import NAMESPACE, Kubernetes
from tests.support.job import JOBS, ROOT, hang_exporter
from tests.support.monitoring import Monitoring
from tests.support.privileges import needs_root
from tests.support.servers import Prometheus
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, needs_root]

CHART = ROOT / "deploy/kubernetes"
MANUAL = (ROOT / "docs/deploy.md").read_text()
OURS = ("configmaps,podmonitors,prometheusrules", "--namespace=monitoring")


@pytest.fixture
def cluster(only_loopback, tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("cluster")) as cluster:
        assert hang_exporter("pack", cluster.folder / "monitoring").returncode == 0
        yield cluster


def from_the_manual(start):
    return re.search(rf"```sh\n({re.escape(start)}.*?)```", MANUAL, re.DOTALL)[1].strip()


def install(cluster, flags=""):
    return cluster.attempt("sh", "-c", f"{from_the_manual('helm upgrade')} {flags}")


def installed(cluster):
    objects = cluster.get(*OURS, "--selector=app.kubernetes.io/name=hang-exporter")
    return {each["kind"]: each for each in objects}


def labels(cluster, name):
    return [each["metadata"]["labels"][name] for each in installed(cluster).values()]


def stack(release):
    """The Prometheus of kube-prometheus-stack, as far as it selects objects by default."""
    selector = {"matchLabels": {"release": release}}
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "Prometheus",
        "metadata": {"name": release, "namespace": "default"},
        "spec": {"ruleSelector": selector, "podMonitorSelector": selector},
    }


def trimmed(spec):
    """Kustomize adds line breaks to folded text. They do no harm where a template trims them."""
    return re.sub(r"-\}\}(\\n)+", "-}}", json.dumps(spec, sort_keys=True))


def test_the_files_apply_and_the_chart_makes_the_same_objects(cluster):
    def contents():
        return {k: trimmed(o.get("spec") or o["data"]) for k, o in installed(cluster).items()}

    cluster.run("kubectl", "apply", "--dry-run=server", "--filename", CHART / "examples")
    cluster.run("sh", "-c", from_the_manual("kubectl apply"))
    applied = contents()
    assert applied.keys() == {"ConfigMap", "PodMonitor", "PrometheusRule"}
    shipped = yaml.safe_load((CHART / "prometheusrule.yaml").read_text())
    assert applied["PrometheusRule"] == trimmed(shipped["spec"])
    cluster.run("kubectl", "delete", "--namespace=monitoring", "--kustomize", CHART)

    cluster.run("helm", "lint", "--strict", CHART)
    assert install(cluster).returncode == 0
    assert contents() == applied
    assert labels(cluster, "release") == ["kube-prometheus-stack"] * 3
    assert installed(cluster)["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    cluster.run("helm", "uninstall", "hang-exporter", "--namespace=monitoring")
    assert not installed(cluster)


def test_the_chart_finds_the_stacks_release_and_follows_its_values(cluster):
    cluster.apply(stack("kps"))
    assert install(cluster).returncode == 0
    assert labels(cluster, "release") == ["kps"] * 3
    cluster.apply(stack("other"))
    assert "--set release=NAME, of: kps, other" in install(cluster).stderr
    assert "intervall" in install(cluster, "--set podMonitor.intervall=9s").stderr

    assert not hang_exporter("pack", cluster.folder / "monitoring", "--label=team=a7").returncode
    values = "release=other,labels.site=b,podMonitor.interval=9s,podMonitor.namespaces={c}"
    assert install(cluster, f"--set '{values},dashboards.annotations.folder=d'").returncode == 0
    assert labels(cluster, "release") + labels(cluster, "site") == ["other"] * 3 + ["b"] * 3
    objects = installed(cluster)
    assert '"team": "a7"' in json.dumps(objects["PrometheusRule"]["spec"])
    assert objects["PodMonitor"]["spec"]["namespaceSelector"] == {"matchNames": ["c"]}
    assert objects["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["interval"] == "9s"
    assert objects["ConfigMap"]["metadata"]["annotations"]["folder"] == "d"
    assert install(cluster, "--set release=kps,dashboards.enabled=false").returncode == 0
    assert installed(cluster).keys() == {"PodMonitor", "PrometheusRule"}


@pytest.fixture
def monitoring(cluster, tmp_path):
    """With the rules that the chart has put in the cluster."""
    assert install(cluster).returncode == 0
    rules = tmp_path / "rules.yml"
    rules.write_text(yaml.safe_dump(installed(cluster)["PrometheusRule"]["spec"]))
    monitoring = Monitoring(tmp_path)
    monitoring.prometheus = Prometheus(tmp_path, (), monitoring.pager, rules=[rules])
    with monitoring:
        yield monitoring


@pytest.fixture
def kubelet(cluster, monitoring, tmp_path):
    monitor = installed(cluster)["PodMonitor"]["spec"]
    (keep,) = monitor["podMetricsEndpoints"][0]["relabelings"]

    def announce(pods):  # as the Prometheus Operator would
        monitoring.prometheus.scrape(*(
            f"{pod['status']['podIP']}:{port['containerPort']}"
            for pod in pods
            if pod["status"]["phase"] == "Running"
            if monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
            for port in pod["spec"]["containers"][0]["ports"]
            if re.fullmatch(keep["regex"], port["name"])
        ))  # fmt: skip

    cluster.start_controllers()
    with Kubelet(cluster, tmp_path, announce) as kubelet:
        try:
            yield kubelet
        finally:
            print(kubelet.logs())


def submit(cluster, work, example, name, job_name_from):
    """The example under another name, with a rank a node, and with JOB_NAME from this label."""
    (work / name).mkdir()
    (work / name / "train.py").symlink_to(JOBS / "until_told.py")
    text = (CHART / "examples" / example).read_text().replace("-per-node=8", "-per-node=1")
    text = re.sub(r"\btrain(-set)?\b(?!\.py)", name, text).replace("$(JOB_NAME)", name)
    text = re.sub(r"(?<=labels\[')\S+-name(?='\])", job_name_from, text)
    cluster.apply(*yaml.safe_load_all(text))


def label_of(kind):
    return re.search(rf"\| `{kind}` \| `(\S+)` \|", MANUAL)[1]


def hangs_and_is_requeued(cluster, monitoring, work, kind, name):
    (work / name / "hang0").touch()
    page = wait_for(monitoring.pager.pages, "a page", 180)[0]
    named = {"run": f"{NAMESPACE}/{name}", "k8s_namespace": NAMESPACE, "k8s_job": name}
    assert page["labels"].items() >= named.items()
    assert page["annotations"]["culprits"] == "1"
    script, _, line = page["annotations"]["site"].partition(":")
    assert Path(script).read_text().splitlines()[int(line) - 1].endswith("# stuck")

    (work / name / "hang0").rename(work / name / "finish0")
    recipe = from_the_manual('kubectl --namespace "$NAMESPACE"')
    words = {"NAMESPACE": page["labels"]["k8s_namespace"], "NAME": page["labels"]["k8s_job"]}
    cluster.run("sh", "-ec", recipe, KIND=kind, LABEL=label_of(kind), **words)
    done = {"job": "complete", "jobset": "completed"}[kind]
    cluster.run("kubectl", "wait", kind, name, f"--for=condition={done}", "--timeout=240s")
    assert monitoring.pages_in_all() == 1


def test_of_two_numbered_jobs_the_hung_one_pages_and_is_requeued(
    cluster, monitoring, kubelet, tmp_path
):
    for name in ("exp-1", "exp-2"):  # no pod has the label, so the names are inferred
        submit(cluster, tmp_path, "container-per-node.yaml", name, "absent")
    monitoring.until("count(pytorch_step > 10) == 4", 240)
    before = {pod["metadata"]["name"] for pod in kubelet.pods()}
    hangs_and_is_requeued(cluster, monitoring, tmp_path, "job", "exp-2")
    kept = [pod for pod in kubelet.pods() if pod["metadata"]["name"] in before]
    assert [(pod["spec"]["hostname"], pod["status"]["phase"]) for pod in kept] == [
        ("exp-1-0", "Running"),
        ("exp-1-1", "Running"),
    ]


@pytest.mark.parametrize("kind", ["jobset", "job"], ids=["as documented", "with a Job's label"])
def test_a_jobset_is_one_run_that_pages_and_is_requeued(
    cluster, monitoring, kubelet, tmp_path, kind
):
    submit(cluster, tmp_path, "jobset.yaml", "exp-3", label_of(kind))
    monitoring.until("count(pytorch_step > 10) == 2", 240)
    hangs_and_is_requeued(cluster, monitoring, tmp_path, "jobset", "exp-3")
