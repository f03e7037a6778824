"""Fleet: which jobs are hung, since when, and what that has cost."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import navigation, panels, queries
from dashboards.queries import FLEET, MAX_ROWS

FIRST_RANKS = 'rank="0"'
LOST_POINTS = 2000  # sets $__interval, at which hangs are sampled for the rank-hours
TO_JOB = {"run": [navigation.TO_JOB]}


def build() -> Dashboard:
    states = f"hang:state:ranks{{{FLEET}}}"
    pages = 'ALERTS{alertname="TrainingHung", alertstate="firing"}'
    held = queries.ranks_held(FLEET)
    lost = f"sum by (run) (sum_over_time({held}[$__range:$__interval])) * $__interval_ms / 3600000"
    largest = f"topk({MAX_ROWS}, sum by (run) ({states}))"
    steps = f"max by (run) ({queries.current('pytorch_step', FIRST_RANKS)})"
    blamed = "count by (machine) (max_over_time(hang:machine:culprit[7d]))"
    board = navigation.board("fleet", "Which training jobs are hung, and what it costs.", "6h")
    for panel in (
        panels.number(
            "Hung jobs",
            "Jobs for which TrainingHung fires now.",
            f"count(group by (run) ({pages})) or vector(0)",
            "short",
            width=6,
            alarm=True,
        ),
        panels.number(
            "Ranks held",
            "All the ranks of the hung jobs, as the others wait for the culprit.",
            f"sum({held}) or vector(0)",
            "short",
            width=6,
            alarm=True,
        ),
        panels.number(
            "Rank-hours lost",
            "Ranks times the hours for which their job's page fired, in the time range.",
            f"sum({lost}) or vector(0)",
            "short",
            width=6,
        ).max_data_points(LOST_POINTS),
        panels.number(
            "Jobs watched",
            "Jobs with a rank that still reports.",
            f"count(group by (run) ({states})) or vector(0)",
            "short",
            width=6,
        ),
        panels.rows(
            "Hung now",
            "Each hung job, with the time of its last progress.",
            ("run", "world", "cause"),
            {"Since": (queries.hung_since(FLEET), "dateTimeAsIso"), "Ranks": (held, "none")},
            links=TO_JOB,
        ),
        panels.lines(
            "Ranks held by hangs",
            "The area under this line is the rank-hours lost.",
            {"ranks": f"sum({held}) or vector(0)"},
            "short",
        ),
        panels.rows(
            "Rank-hours lost by job",
            f"The {MAX_ROWS} jobs whose hangs cost most in the time range.",
            ("run",),
            {"Rank-hours": (f"sort_desc(topk({MAX_ROWS}, {lost}))", "short")},
            links=TO_JOB,
            width=12,
            height=8,
        ).max_data_points(LOST_POINTS),
        panels.rows(
            "Jobs",
            f"The {MAX_ROWS} largest jobs that still report.",
            ("run",),
            {
                "Ranks": (f"sort_desc({largest})", "none"),
                "Step": (f"{steps} and {largest}", "none"),
                "Since progress": (f"max by (run) (hang:job:stalled_seconds) and {largest}", "s"),
            },
            links=TO_JOB,
            width=12,
            height=10,
        ),
        panels.rows(
            "Alerts",
            "Pages, and warnings such as a straggler or a long checkpoint.",
            ("run", "alertname", "severity"),
            f"topk({MAX_ROWS}, count by (run, alertname, severity) ({queries.firing(FLEET)}))",
            links=TO_JOB,
            width=12,
            height=10,
        ),
        panels.rows(
            "Hosts that keep holding the culprit",
            "In how many runs each host held a hang's culprit within a week. Three are a warning.",
            ("machine",),
            {"Runs": (f"sort_desc(topk({MAX_ROWS}, {blamed}))", "none")},
            height=6,
        ),
    ):
        board.with_panel(panel)
    return board
