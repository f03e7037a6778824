"""Goodput, and the GPU hours that jobs lose."""

from exporter.identity import DRIVER_WORLD
from exporter.outputs.rules.parts import Group, Record

_LOST = "hang:job:lost_gpus"
_STARTING = """(pytorch_steps_total{rank="0"} == 0
          and on ($rank) hang:rank:quiet_seconds{rank="0"})"""
# Without a number of its own, a job counts from 0 again and we cannot tell what it repeats.
_REPEATING = """(hang:job:step > hang:job:steps
          and on (run) hang:run:step < max_over_time(hang:run:step[3d]))"""
_STEPPING = 'rate(pytorch_time_seconds_total{kind!~"startup|hung"}[5m])'

_JOBS = (
    Record(
        "hang:job:gpus",
        "Each rank counts as one GPU. A Ray driver has none, and a log does not tell.",
        f'max by ($job) (pytorch_world_size{{world!~"{DRIVER_WORLD}|log"}} $unless_gone)',
    ),
    Record(
        "hang:job:time_ratio",
        "The share of its ranks' time that each kind has taken.",
        """
        sum by ($job, kind) (rate(pytorch_time_seconds_total[5m]) $unless_gone)
        / on ($job) group_left () (sum by ($job) (rate(pytorch_time_seconds_total[5m]) $unless_gone) > 0)
        """,
    ),
    Record("hang:run:step", "A restart may change `world`.", "max by (run) (hang:job:step)"),
    Record(
        _LOST,
        "The GPUs that a job is losing now. Only the first cause that applies counts.",
        "hang:job:gpus and on ($job) hang:job:hung",
        {"cause": "hang"},
    ),
    Record(
        _LOST,
        "It has not made its first step.",
        f"""
        hang:job:gpus and on ($job) {_STARTING}
        unless on ($job) hang:job:hung
        """,
        {"cause": "startup"},
    ),
    Record(
        _LOST,
        "It has resumed from a checkpoint, and is below a step that it had reached before.",
        f"""
        hang:job:gpus and on ($job) {_REPEATING}
        unless on ($job) hang:job:hung
        """,
        {"cause": "repeat"},
    ),
    Record(
        _LOST,
        "A straggler costs it a share of its time.",
        f"""
        hang:job:gpus * max by ($job) (hang:rank:straggling)
        unless on ($job) (hang:job:hung or {_REPEATING})
        """,
        {"cause": "straggler"},
    ),
    Record(
        "hang:job:goodput",
        """The share of its time that goes into new steps. The ranks wait for each other, so the one
        with the least time in its steps counts. A straggler may be that same loss again.""",
        f"""
        min by ($job) (
          sum by ($job, rank, host) (rate(pytorch_time_seconds_total{{kind="step"}}[5m]) $unless_gone)
          / (sum by ($job, rank, host) ({_STEPPING} $unless_gone) > 0)
          or 1 - {_LOST} / on ($job) group_left () hang:job:gpus)
        and hang:job:gpus
        """,
    ),
)

_TOTALS = (
    Record("hang:fleet:gpus", "Those of the jobs whose goodput is known.", "sum(hang:job:gpus and hang:job:goodput)"),
    Record("hang:fleet:useful_gpus", "Those that make new steps.", "sum(hang:job:gpus * hang:job:goodput)"),
    Record(
        "hang:fleet:goodput_7d",
        "Over the last week.",
        "sum_over_time(hang:fleet:useful_gpus[7d]) / sum_over_time(hang:fleet:gpus[7d])",
    ),
    Record(
        "hang:run:lost_gpu_hours_7d",
        "Each sample stands for a minute.",
        f"sum by (run, cause) (sum_over_time({_LOST}[7d])) / 60",
    ),
    Record("hang:fleet:lost_gpu_hours_7d", "Of all jobs.", "sum by (cause) (hang:run:lost_gpu_hours_7d)"),
)  # fmt: skip

GROUP = Group(
    "hang-exporter-cost",
    "Goodput, and the GPU hours that jobs lose. The hours are right only at this interval.",
    (*_JOBS, *_TOTALS),
    interval="1m",
)
