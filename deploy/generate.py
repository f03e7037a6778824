"""`python -m deploy.generate`: wrap the rules and dashboards as Kubernetes objects."""

import json
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[1]
LABELS = {"app.kubernetes.io/name": "hang-exporter", "release": "kube-prometheus-stack"}


class _Dumper(yaml.SafeDumper):
    """Keeps expressions on their own lines, so that an operator can read and edit them."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def prometheus_rule() -> dict[str, Any]:
    # The cluster's Prometheus has its own global interval, 30 s by default, which delays a page.
    interval = _load(ROOT / "deploy/prometheus.yml")["global"]["evaluation_interval"]
    groups = [
        {"name": group["name"], "interval": interval} | group
        for path in sorted(ROOT.glob("rules/*.rules.yml"))
        for group in _load(path)["groups"]
    ]
    return {
        "apiVersion": "monitoring.coreos.com/v1",
        "kind": "PrometheusRule",
        "metadata": {"name": "hang-exporter", "labels": LABELS},
        "spec": {"groups": groups},
    }


def dashboards() -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": "hang-exporter-dashboards",
            "labels": LABELS | {"grafana_dashboard": "1"},
        },
        # Grafana's sidecar puts every ConfigMap's files in one folder, hence the prefix.
        "data": {
            f"hang-exporter-{path.name}": json.dumps(
                json.loads(path.read_bytes()), separators=(",", ":")
            )
            for path in sorted(ROOT.glob("dashboards/*.json"))
        },
    }


def files() -> dict[Path, str]:
    return {
        ROOT / "deploy/kubernetes" / name: f"# Made from {source} by `python -m deploy.generate`.\n"
        + yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=1 << 20, allow_unicode=True)
        for name, source, content in (
            ("prometheusrule.yaml", "rules/", prometheus_rule()),
            ("dashboards.yaml", "dashboards/", dashboards()),
        )
    }


def _load(path: Path) -> Any:
    return yaml.safe_load(path.read_bytes())


if __name__ == "__main__":
    for target, text in files().items():
        target.write_text(text, encoding="utf-8")
