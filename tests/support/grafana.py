"""What Grafana does before it draws: fill in a dashboard's variables and ask Prometheus."""

import json
import math
import re
import time
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

FOLDER = Path(__file__).resolve().parents[2] / "dashboards"
VARIABLE = re.compile(r"\$\{([\w.]+)(?::(\w+))?\}|\$([a-zA-Z_]\w*)")


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def links(panel):
    """A table's links, by the column that they are on."""
    return {
        override["matcher"]["options"]: setting["value"]
        for override in panel["fieldConfig"]["overrides"]
        for setting in override["properties"]
        if setting["id"] == "links"
    }


class View:
    """A dashboard open on the `span` seconds up to `at`, or now, with some variables chosen."""

    def __init__(self, prometheus, name, span=300, at=None, **chosen):
        self.prometheus, self.board, self.span, self.at = prometheus, load(name), span, at
        self.panels = {panel["title"]: panel for panel in panels(self.board)}
        self.options = {}
        self.values = {"__range": f"{span}s", "__rate_interval": "8s"}
        self.values |= {"__interval": "1s", "__interval_ms": "1000"}
        for variable in self.board["templating"]["list"]:
            self.values[variable["name"]] = self._choose(
                variable, chosen.pop(variable["name"], None)
            )
        assert not chosen, f"{name} has no such variables: {chosen}"

    def _choose(self, variable, value):
        if variable["type"] == "datasource":
            return value or f"my-{variable['query']}"
        options = self.options[variable["name"]] = self._options(variable)
        assert options, f"no values for ${variable['name']}"
        assert value is None or value in options
        if not (variable["includeAll"] or variable["multi"]):
            return (value or options[0]).replace("\\", "\\\\")
        if value is None and "allValue" in variable:
            return variable["allValue"]
        patterns = map(re.escape, [value] if value else options)
        return f"({'|'.join(patterns)})".replace("\\", "\\\\")

    def _options(self, variable):
        query = self.fill(variable["query"])
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            found = self.prometheus.api("series", {"match[]": match[1]})
            return sorted({labels[match[2]] for labels in found if match[2] in labels})
        found = self.prometheus.query(re.fullmatch(r"query_result\((.+)\)", query)[1], self.at)
        texts = (", ".join(f'{k}="{v}"' for k, v in labels.items()) for labels, _ in found)
        return [re.search(variable["regex"].strip("/"), text)[1] for text in texts]

    def fill(self, text):
        return VARIABLE.sub(lambda match: self.values[match[1] or match[3]], text)

    def series(self, target):
        """A list of (labels, values), with only the values that can be drawn."""
        form, now = {"query": self.fill(target["expr"])}, self.at or time.time()
        if target["range"]:
            form |= {"start": now - self.span, "end": now, "step": 1}
        elif self.at:
            form["time"] = now
        result = self.prometheus.api("query_range" if target["range"] else "query", form)["result"]
        return [
            (each["metric"], values)
            for each in result
            for points in [each["values"] if target["range"] else [each["value"]]]
            if (values := [float(value) for _, value in points if math.isfinite(float(value))])
        ]

    def lines(self, title):
        """A panel's values by their legend."""
        return {
            re.sub(r"\{\{(\w+)\}\}", r"{\1}", target["legendFormat"]).format_map(labels): values
            for target in self.panels[title]["targets"]
            for labels, values in self.series(target)
        }

    def number(self, title):
        ((_, (value,)),) = self.series(self.panels[title]["targets"][0])
        return value

    def table(self, title):
        """A table's rows, after its `merge` and `organize` transformations."""
        panel, merged = self.panels[title], {}
        answers = {target["refId"]: self.series(target) for target in panel["targets"]}
        several = sum(map(bool, answers.values())) > 1
        for name, series in answers.items():
            for labels, (value,) in series:
                row = merged.setdefault(frozenset(labels.items()), dict(labels))
                row[f"Value #{name}" if several else "Value"] = value
        layout = panel["transformations"][1]["options"]
        return [
            {layout["renameByName"].get(k, k): row[k] for k in layout["includeByName"] if k in row}
            for row in merged.values()
        ]

    def url(self, link, row):
        """The path and parameters that a click on a row's link leads to."""

        def value(match):
            name, form = match[1], match[2]
            if name == "__url_time_range":
                return f"from=now-{self.span}s&to=now"
            field = name.removeprefix("__data.fields.")
            text = self.values[name] if field == name else row[field]
            forms = {None: text, "percentencode": quote(text, safe="")}
            return (forms | {"queryparam": f"var-{name}={quote(text)}"})[form]

        parts = urlsplit(VARIABLE.sub(value, link["url"]))
        return parts.path, dict(parse_qsl(parts.query))

    def click(self, title, column, row):
        path, parameters = self.url(links(self.panels[title])[column][0], row)
        (name,) = [p.stem for p in FOLDER.glob("*.json") if path == f"/d/{load(p.stem)['uid']}"]
        chosen = {key[4:]: value for key, value in parameters.items() if key.startswith("var-")}
        return View(self.prometheus, name, self.span, self.at, **chosen)

    def without_data(self):
        """Queries that give nothing, and legends and columns whose label is missing."""
        gaps = []
        for title, panel in self.panels.items():
            for target in panel["targets"]:
                series = self.series(target)
                wanted = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
                if panel["type"] == "table":
                    columns = panel["transformations"][1]["options"]["includeByName"]
                    wanted = {name for name in columns if not name.startswith("Value")}
                missing = wanted.difference(*(labels for labels, _ in series))
                if missing or not series:
                    gaps.append((title, target["refId"], sorted(missing)))
        return gaps
