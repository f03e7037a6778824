"""`python -m dashboards.generate`: write the dashboards' JSON."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import fleet, goodput, job, rank


def files() -> dict[Path, str]:
    boards = {"fleet": fleet.build(), "job": job.build(), "rank": rank.build()}
    boards["goodput"] = goodput.build()
    return {
        Path(__file__).resolve().with_name(f"{name}.json"): json.dumps(_finish(board), indent=1)
        + "\n"
        for name, board in boards.items()
    }


def _finish(builder: Dashboard) -> Any:
    """Mend what the SDK leaves out or adds against Grafana's schema."""
    board = json.loads(JSONEncoder(sort_keys=True).encode(builder.build()))
    for number, panel in enumerate(board["panels"], start=1):
        panel["id"] = number
        panel.get("options", {}).pop("footer", None)
    for variable in board["templating"]["list"]:
        for interval_only in ("auto", "auto_min", "auto_count"):
            del variable[interval_only]
    for link in board["links"]:
        del link["placement"]  # the SDK's default hides the link in a menu
    return board


if __name__ == "__main__":
    for target, text in files().items():
        target.write_text(text, encoding="utf-8")
