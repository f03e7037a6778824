"""The few kinds of panel that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from dashboards.navigation import PROMETHEUS, WatcherLink

MAX_POINTS = 200  # Prometheus holds points x series in memory, and a job can have 16,384 ranks
BUCKET_POINTS = 100  # a histogram has many series a node
STATE_COLORS = {
    "running": "green",
    "finished": "blue",
    "busy": "light-blue",
    "waiting": "yellow",
    "idle": "orange",
    "gil_held": "purple",
    "stopped": "red",
    "dead": "dark-red",
}

AnyPanel = stat.Panel | table.Panel | timeseries.Panel | statetimeline.Panel | heatmap.Panel
Panel = TypeVar(
    "Panel", stat.Panel, table.Panel, timeseries.Panel, statetimeline.Panel, heatmap.Panel
)


def number(
    title: str, description: str, query: str, unit: str, *, width: int = 4, alarm: bool = False
) -> stat.Panel:
    """One value. With `alarm`, it is red from 1 up."""
    steps = [model.Threshold(None, "green"), model.Threshold(1, "red")]
    return (
        _stat(title, description, _query(query).instant(), width)
        .unit(unit)
        .color_mode(kinds.BigValueColorMode.BACKGROUND if alarm else kinds.BigValueColorMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().steps(steps if alarm else steps[:1]))
    )


def words(
    title: str, description: str, query: str, legend: str, colors: Sequence[str], *, width: int
) -> stat.Panel:
    """Label values as text, on the colour that the value (0, 1, ...) picks."""
    steps = [model.Threshold(value or None, color) for value, color in enumerate(colors)]
    return (
        _stat(title, description, _query(query).instant().legend_format(legend), width)
        .unit("none")
        .text_mode(kinds.BigValueTextMode.NAME)
        .color_mode(kinds.BigValueColorMode.BACKGROUND)
        .thresholds(dashboard.ThresholdsConfig().steps(steps))
    )


def rows(
    title: str,
    description: str,
    labels: Sequence[str],
    values: Mapping[str, tuple[str, str]] | str,
    *,
    links: Mapping[str, Sequence[WatcherLink]] | None = None,
    width: int = 24,
    height: int = 7,
) -> table.Panel:
    """A column for each label and for each `heading: (query, unit)`, or one query's labels only."""
    columns = {"": (values, "none")} if isinstance(values, str) else values
    panel = _frame(table.Panel(), title, description, width, height).no_value("-")
    headings = {}
    for index, (heading, (query, unit)) in enumerate(columns.items()):
        name = chr(ord("A") + index)
        panel.with_target(_query(query, name).instant().format(PromQueryFormat.TABLE))
        if heading:
            headings[f"Value #{name}" if len(columns) > 1 else "Value"] = heading
            panel.override_by_name(heading, [model.DynamicConfigValue("unit", unit)])
    for label, targets in (links or {}).items():
        panel.override_by_name(label, [model.DynamicConfigValue("links", list(targets))])
    layout = {
        "includeByName": dict.fromkeys([*labels, *headings], True),
        "indexByName": {name: index for index, name in enumerate([*labels, *headings])},
        "renameByName": headings,
    }
    return (
        panel.with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
        .cell_options(kinds.TableAutoCellOptions())
    )


def lines(
    title: str,
    description: str,
    queries: Mapping[str, str],
    unit: str,
    *,
    width: int = 12,
) -> timeseries.Panel:
    """A graph of `legend: query`."""
    panel = (
        _frame(timeseries.Panel(), title, description, width, 8)
        .unit(unit)
        .max_data_points(MAX_POINTS)
        .legend(_legend(shown=True))
        .tooltip(_tooltip(kinds.TooltipDisplayMode.MULTI))
    )
    for index, (legend, query) in enumerate(queries.items()):
        panel.with_target(_query(query, chr(ord("A") + index)).range().legend_format(legend))
    return panel


def state_counts(title: str, description: str, query: str, *, width: int) -> timeseries.Panel:
    panel = lines(title, description, {"{{state}}": query}, "short", width=width)
    for state, color in STATE_COLORS.items():
        fixed = model.FieldColor(model.FieldColorModeId.FIXED, color)
        panel.override_by_name(state, [model.DynamicConfigValue("color", fixed)])
    return panel.fill_opacity(60).stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))


def state_bands(
    title: str, description: str, query: str, legend: str, *, width: int, height: int
) -> statetimeline.Panel:
    """A band for each series, whose value is a position in STATE_COLORS."""
    names = {
        str(code): model.ValueMappingResult(text=state, color=color, index=code)
        for code, (state, color) in enumerate(STATE_COLORS.items())
    }
    return (
        _frame(statetimeline.Panel(), title, description, width, height)
        .with_target(_query(query).range().legend_format(legend))
        .unit("none")
        .max_data_points(MAX_POINTS)
        .mappings([model.ValueMap(options=names)])
        # With the default scheme, thresholds, Grafana would merge all states into one range.
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("gray"))
        .legend(_legend(shown=False))
        .tooltip(_tooltip(kinds.TooltipDisplayMode.SINGLE))
    )


def buckets(title: str, description: str, query: str) -> heatmap.Panel:
    """A heatmap of a histogram of seconds."""
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME)
    return (
        _frame(heatmap.Panel(), title, description, 12, 8)
        .with_target(_query(query).range().format(PromQueryFormat.HEATMAP).legend_format("{{le}}"))
        .unit("ops")
        .max_data_points(BUCKET_POINTS)
        .calculate(False)
        .color(colors.scheme("Oranges").fill("dark-orange").exponent(0.5).steps(64))
        .y_axis(heatmap.YAxisConfig().unit("s"))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
    )


def _frame(panel: Panel, title: str, description: str, width: int, height: int) -> Panel:
    panel.title(title).description(description).datasource(PROMETHEUS).span(width).height(height)
    return panel


def _query(expression: str, name: str = "A") -> prometheus.Dataquery:
    query = prometheus.Dataquery().expr(" ".join(expression.split()))
    return query.ref_id(name).editor_mode(QueryEditorMode.CODE)


def _stat(title: str, description: str, query: prometheus.Dataquery, width: int) -> stat.Panel:
    return (
        _frame(stat.Panel(), title, description, width, 4)
        .with_target(query)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    )


def _legend(*, shown: bool) -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(shown).display_mode(kinds.LegendDisplayMode.LIST)


def _tooltip(mode: kinds.TooltipDisplayMode) -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(mode).sort(kinds.SortOrder.DESCENDING)
