"""Goodput: how much of the GPUs' time goes into new steps, and where the rest goes."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from dashboards import navigation, panels
from dashboards.queries import MAX_ROWS

CAUSES = {
    "hang": ("Hangs", "while TrainingHung fired"),
    "straggler": ("Stragglers", "in waiting for a slow rank"),
    "startup": ("Start-up", "before a job's first step"),
    "repeat": ("Repeated steps", "on steps made again after a restart"),
}
RUN = 'run="$run"'


def build() -> Dashboard:
    about = "How much GPU time goes into new steps, and what the rest is lost to."
    board = navigation.board("goodput", about, "7d").with_variable(navigation.runs())
    board.with_row(Row("The fleet's last week: goodput, and GPU hours lost by cause")).with_panel(
        panels.number(
            "Goodput",
            "The share of all jobs' GPU time that went into new steps.",
            "hang:fleet:goodput_7d",
            "percentunit",
            width=8,
        )
    )
    for cause, (title, when) in CAUSES.items():
        week = f'sum(hang:fleet:lost_gpu_hours_7d{{cause="{cause}"}}) or vector(0)'
        board.with_panel(panels.number(title, f"GPU hours lost {when}.", week, "short"))
    worst = f"topk({MAX_ROWS}, {_hours('')})"
    columns = {"All causes": (f"sort_desc({worst})", "short")}
    for cause, (title, _) in CAUSES.items():
        hours = _hours(f'cause="{cause}"')
        columns[title] = (f"{hours} and {worst} or 0 * {worst}", "short")
    board.with_row(Row("All jobs in the time range"))
    for panel in (
        panels.rows(
            "GPU hours lost by job",
            f"The {MAX_ROWS} jobs that lost most.",
            ("run",),
            columns,
            links={"run": [navigation.TO_JOB]},
            height=8,
        ),
        panels.lines(
            "Fleet goodput",
            "The share of the GPUs that make new steps.",
            {"goodput": "hang:fleet:useful_gpus / hang:fleet:gpus"},
            "percentunit",
        ),
        _lost_gpus("GPUs being lost", "", width=12),
    ):
        board.with_panel(panel)
    board.with_row(Row("The chosen job"))
    for graph in (
        panels.lines(
            "Job goodput",
            "The share of its time that goes into new steps.",
            {"world {{world}}": f"hang:job:goodput{{{RUN}}}"},
            "percentunit",
            width=8,
        ),
        panels.lines(
            "Where its time goes",
            "The share of each kind, over all its ranks.",
            {"{{kind}}": f"avg by (kind) (hang:job:time_ratio{{{RUN}}})"},
            "percentunit",
            width=8,
        ),
        _lost_gpus("Its GPUs being lost", RUN, width=8),
    ):
        board.with_panel(graph)
    return board


def _hours(scope: str) -> str:
    """The rules record a sample a minute."""
    return f"sum by (run) (sum_over_time(hang:job:lost_gpus{{{scope}}}[$__range])) / 60"


def _lost_gpus(title: str, scope: str, width: int) -> timeseries.Panel:
    """The mean since the point before, or a week's graph would miss most hangs."""
    minutes = f"sum_over_time(hang:job:lost_gpus{{{scope}}}[$__interval])"
    mean = {"{{cause}}": f"sum by (cause) ({minutes}) * 60000 / $__interval_ms"}
    return panels.lines(title, "By cause.", mean, "short", width=width).interval("1m")
