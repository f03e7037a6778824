"""Our Grafana JSON as a Perses dashboard, with the same layout, variables and queries."""

import json
import re

from tests.support import grafana
from tests.support.servers import TOOLS

BUNDLE = TOOLS / "perses/page.js"
UNITS = {"s": "seconds", "ops": "ops/sec", "percentunit": "percent-decimal"}
COLORS = {
    "green": "#56a64b",
    "blue": "#3274d9",
    "light-blue": "#8ab8ff",
    "yellow": "#f2cc0c",
    "orange": "#ff780a",
    "purple": "#a352cc",
    "red": "#e02f44",
    "dark-red": "#ad0317",
}


def write_page(path, name, prometheus, seconds, **chosen):
    """A page that shows the last `seconds` of a dashboard, with some variables chosen."""
    assert BUNDLE.exists(), "`make test-dashboards` installs Perses"
    given = {"prometheus": prometheus.url, "dashboard": _dashboard(name, seconds, chosen)}
    path.write_text(
        '<!doctype html><meta charset="utf-8">'
        f'<link rel="stylesheet" href="{BUNDLE.with_suffix(".css")}">'
        f'<body><script>Object.assign(window, {json.dumps(given)})</script><script src="{BUNDLE}">'
        "</script>"
    )


def _dashboard(name, seconds, chosen):
    board, panels, grids, top = grafana.load(name), {}, [{"items": []}], 0
    for panel in board["panels"]:
        box, key = panel["gridPos"], str(panel["id"])
        if panel["type"] == "row":
            grids.append({"display": {"title": panel["title"]}, "items": []})
            top = box["y"] + 1
            continue
        panels[key] = _panel(panel)
        place = {"x": box["x"], "y": box["y"] - top, "width": box["w"], "height": box["h"]}
        grids[-1]["items"].append(place | {"content": {"$ref": f"#/spec/panels/{key}"}})
    variables = [each for each in board["templating"]["list"] if each["type"] == "query"]
    spec = {
        "duration": f"{seconds}s",
        "variables": [_variable(each, chosen.get(each["name"]), seconds) for each in variables],
        "panels": panels,
        "layouts": [{"kind": "Grid", "spec": grid} for grid in grids if grid["items"]],
    }
    return {"kind": "Dashboard", "metadata": {"name": board["title"]}, "spec": spec}


def _plugin(kind, **spec):
    return {"plugin": {"kind": kind, "spec": spec}}


def _variable(variable, value, seconds):
    if found := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
        spec = _plugin("PrometheusLabelValuesVariable", matchers=[found[1]], labelName=found[2])
    else:
        query = re.fullmatch(r"query_result\((.+)\)", variable["query"])[1]
        query = query.replace("$__range", f"{seconds}s")  # which Perses fills in only for panels
        label = re.search(r"(\w+)=", variable["regex"])[1]
        spec = _plugin("PrometheusPromQLVariable", expr=query, labelName=label)
    spec |= {
        "name": variable["name"],
        "allowAllValue": variable["includeAll"],
        "allowMultiple": variable["multi"],
        "defaultValue": value or variable.get("current", {}).get("value"),
        "customAllValue": variable.get("allValue"),
    }
    return {"kind": "ListVariable", "spec": {k: v for k, v in spec.items() if v is not None}}


def _panel(panel):
    # Perses 0.52 draws a heatmap only of a native histogram, so each bucket becomes a line.
    draw = {"stat": _stat, "table": _table, "state-timeline": _bands}.get(panel["type"], _lines)
    queries = []
    for target, unit in zip(panel["targets"], _units(panel), strict=True):
        query, legend = target["expr"], target.get("legendFormat", "")
        if unit.startswith("dateTime"):
            query = f"time() - ({query}) / 1000"  # it has no dates either
        spec = _plugin("PrometheusTimeSeriesQuery", query=query, seriesNameFormat=legend)
        queries.append({"kind": "TimeSeriesQuery", "spec": spec})
    display = {"name": panel["title"], "description": panel["description"]}
    return {"kind": "Panel", "spec": {"display": display, "queries": queries} | draw(panel)}


def _units(panel):
    """One for each query."""
    config = panel["fieldConfig"]
    columns = [
        p["value"] for o in config["overrides"] for p in o["properties"] if p["id"] == "unit"
    ]
    return columns or [config["defaults"].get("unit", "none")] * len(panel["targets"])


def _format(unit):
    name = UNITS.get("s" if unit.startswith("dateTime") else unit, "decimal")
    return {"unit": name, "shortValues": unit == "short"}


def _stat(panel):
    steps = [
        {"value": step["value"] or 0, "color": COLORS.get(step["color"], "#444444")}
        for step in panel["fieldConfig"]["defaults"]["thresholds"]["steps"]
    ]
    label = re.search(r"\{\{(\w+)", panel["targets"][0].get("legendFormat", ""))
    is_colored = panel["options"]["colorMode"] != "none"
    return _plugin(
        "StatChart",
        calculation="last-number",
        format=_format(_units(panel)[0]),
        metricLabel=label and f"^{label[1]}$",
        thresholds={"defaultColor": "#444444", "steps": steps * is_colored},
        valueFontSize=32,
    )


def _table(panel):
    layout = panel["transformations"][1]["options"]
    headings, units = layout["renameByName"], _units(panel)
    order = sorted(layout["indexByName"], key=layout["indexByName"].get)
    columns = [{"name": name, "align": "left"} for name in order if name not in headings]
    for index, name in enumerate(sorted(headings)):
        value = f"value #{index + 1}" if len(headings) > 1 else "value"
        columns.append({"name": value, "header": headings[name], "format": _format(units[index])})
    columns += [{"name": name, "hide": True} for name in ["timestamp", *["value"] * (not headings)]]
    merge = [{"kind": "MergeSeries", "spec": {}}] * (len(headings) > 1)
    return _plugin("Table", density="compact", columnSettings=columns, transforms=merge)


def _bands(panel):
    (names,) = panel["fieldConfig"]["defaults"]["mappings"]
    mappings = [
        {
            "kind": "Value",
            "spec": {"value": code, "result": {"value": to["text"], "color": COLORS[to["color"]]}},
        }
        for code, to in names["options"].items()
    ]
    return _plugin("StatusHistoryChart", mappings=mappings, **_legend(panel))


def _lines(panel):
    defaults = panel["fieldConfig"]["defaults"]
    custom = defaults.get("custom", {})
    visual = {"areaOpacity": custom.get("fillOpacity", 0) / 100}
    visual |= {"stack": "all"} if "stacking" in custom else {}
    axis = {"format": _format(defaults["unit"])} | {
        k: defaults[k] for k in {"min"} & defaults.keys()
    }
    return _plugin("TimeSeriesChart", yAxis=axis, visual=visual, **_legend(panel))


def _legend(panel):
    is_shown = panel["options"].get("legend", {}).get("showLegend", True)
    return {"legend": {"position": "bottom"}} if is_shown else {}
