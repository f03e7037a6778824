"""What the dashboards share: their frame, their variables and the links between them."""

import json
from urllib.parse import quote

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef

PROMETHEUS = DataSourceRef(type_val="prometheus", uid="${datasource}")
TRACE_STORES = ("jaeger", "tempo")

WatcherLink = dict[str, str]


def board(name: str, description: str, since: str) -> dashboard.Dashboard:
    others = (
        dashboard.DashboardLink("Training")
        .type(model.DashboardLinkType.DASHBOARDS)
        .tags(["hang-exporter"])
        .include_vars(True)
        .keep_time(True)
    )
    return (
        dashboard.Dashboard(f"Training / {name.title()}")
        .uid(f"hang-exporter-{name}")
        .description(description)
        .tags(["hang-exporter"])
        .time(f"now-{since}", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
    )


def choice(name: str, description: str, query: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .description(description)
        .datasource(PROMETHEUS)
        .query(" ".join(query.split()))
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def with_all(variable: dashboard.QueryVariable) -> dashboard.QueryVariable:
    return variable.include_all(True).current(model.VariableOption(text="All", value="$__all"))


def runs() -> dashboard.QueryVariable:
    return choice("run", "The job.", "label_values(pytorch_world_size, run)")


def worlds() -> dashboard.QueryVariable:
    return choice(
        "world",
        "A run can hold several worlds, each with a rank 0, and a restart can begin a new one.",
        'label_values(pytorch_world_size{run="$run"}, world)',
    )


def to_trace(store: str) -> WatcherLink:
    """Opens a table row's trace in Explore, from the data source in the variable `store`."""
    source = f"${{{store}}}"
    query = {"refId": "A", "datasource": {"type": store, "uid": source}}
    query["query"] = trace = "${__data.fields.trace_id}"
    if store == "tempo":
        query["queryType"] = "traceql"
    panes = quote(json.dumps({"a": {"datasource": source, "queries": [query]}}).replace(" ", ""))
    for variable in (source, trace):
        panes = panes.replace(quote(variable), variable)
    url = f"/explore?schemaVersion=1&panes={panes}"
    return {"title": f"Stack dump in {store.title()}", "url": url}


def _to(name: str, *labels: str) -> WatcherLink:
    """Opens another dashboard on a table row's labels."""
    values = "".join(f"&var-{label}=${{__data.fields.{label}:percentencode}}" for label in labels)
    url = f"/d/hang-exporter-{name}?${{__url_time_range}}&${{datasource:queryparam}}{values}"
    return {"title": f"Open the {name}", "url": url}


TO_JOB = _to("job", "run")
TO_RANK = _to("rank", "run", "world", "rank")
