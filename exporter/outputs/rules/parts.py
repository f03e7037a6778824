"""What rules are made of, and the phrases that many of them share.

An expression is PromQL in which `$name` stands for one of PHRASES or for a threshold.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Record:
    """A recording rule. `comment` goes above it in the YAML."""

    name: str
    comment: str
    expr: str
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Alert:
    """An alerting rule. It gets a `runbook_url` that follows from its name."""

    name: str
    comment: str
    expr: str
    annotations: dict[str, str]
    labels: dict[str, str] = field(default_factory=lambda: {"severity": "warning"})
    lasting: str = ""  # Prometheus's `for`


@dataclass(frozen=True)
class Group:
    """Rules that Prometheus evaluates in order."""

    name: str
    comment: str
    rules: tuple[Record | Alert, ...]
    interval: str = ""


_JOB = "run, world"
# `attempt` and `instance` tell a node's old series from its new ones. Either may be absent.
_NODE = f"{_JOB}, attempt, instance"

PHRASES = {
    "job": _JOB,
    "node": _NODE,
    "watcher": f"{_NODE}, host",
    "rank": f"{_NODE}, rank",
    "scheduler": "slurm_job_id, k8s_namespace, k8s_job",
    "unless_gone": f"unless on ({_NODE}) hang:watcher:gone",
    "ended": 'hang:rank:quiet_seconds{state=~"dead|finished"}',
    "paused": 'hang:rank:quiet_seconds{state!~"running|waiting"}',
}

# The same for annotations, where `$` belongs to Go's templates.
TEMPLATE_PHRASES = {
    "THIS_JOB": '$job := printf "run=%q, world=%q" $labels.run $labels.world',
    "AS_TEXT": 'reReplaceAll $unsafe "?$1"',  # for text from a job
}
# Control characters, and what chat services act on: <!channel>, <@user> and <https://link|text>.
UNSAFE = r"{{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}"
