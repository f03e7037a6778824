"""`python -m deploy.generate`: write the rule files, and the Kubernetes objects."""

import json
from pathlib import Path
from typing import Any

import yaml

from exporter.outputs import rules
from exporter.outputs.rules.options import Options
from exporter.outputs.rules.render import KUBERNETES_LABELS

ROOT = Path(__file__).resolve().parents[1]


def dashboards() -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {
            "name": "hang-exporter-dashboards",
            "labels": KUBERNETES_LABELS | {"grafana_dashboard": "1"},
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
    boards = yaml.dump(dashboards(), sort_keys=False, width=1 << 20, allow_unicode=True)
    texts = rules.files(Options()) | {
        "deploy/kubernetes/dashboards.yaml": (
            f"# Made from dashboards/ by `python -m deploy.generate`.\n{boards}"
        )
    }
    return {ROOT / name: text for name, text in texts.items()}


if __name__ == "__main__":
    for target, text in files().items():
        target.write_text(text, encoding="utf-8")
