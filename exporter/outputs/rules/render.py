"""Rule groups as commented YAML. A YAML library would drop the comments and the line breaks."""

import json
import re
from collections.abc import Iterator, Sequence
from string import Template
from textwrap import dedent, indent, wrap

from exporter.outputs.rules.options import THRESHOLDS, Options
from exporter.outputs.rules.parts import PHRASES, TEMPLATE_PHRASES, UNSAFE, Alert, Group, Record

KUBERNETES_LABELS = {"app.kubernetes.io/name": "hang-exporter", "release": "kube-prometheus-stack"}
# A cluster's Prometheus has its own global interval, 30 s by default, which delays a page.
_KUBERNETES_INTERVAL = "5s"
_HEADER = "# Written by `hang-exporter pack`, whose options set the thresholds and labels below.\n"
_SCRAPED = re.compile(r"\b((?:pytorch|hang_exporter|XPU_TIMER)_\w+)(?:\{([^}]*)\})?")


def rule_file(groups: Sequence[Group], options: Options) -> str:
    return _HEADER + _groups(groups, options, "")


def prometheus_rule(groups: Sequence[Group], options: Options) -> str:
    return (
        f"{_HEADER}apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata:\n"
        f"  name: hang-exporter\n  labels: {_quoted(KUBERNETES_LABELS)}\nspec:\n"
    ) + indent(_groups(groups, options, _KUBERNETES_INTERVAL), "  ")


def _groups(groups: Sequence[Group], options: Options, interval: str) -> str:
    texts = []
    for group in groups:
        lines = [*_comment(group.comment), f"- name: {group.name}"]
        if period := group.interval or interval:
            lines.append(f"  interval: {period}")
        rules = "\n\n".join("\n".join(_rule(rule, options)) for rule in group.rules)
        texts.append("\n".join([*lines, "  rules:", indent(rules, "    ")]))
    return "groups:\n" + indent("\n\n".join(texts), "  ") + "\n"


def _rule(rule: Record | Alert, options: Options) -> Iterator[str]:
    yield from _comment(rule.comment)
    yield f"- {'record' if isinstance(rule, Record) else 'alert'}: {rule.name}"
    if labels := rule.labels | (options.labels if isinstance(rule, Alert) else {}):
        yield f"  labels: {_quoted(labels)}"
    yield "  expr: |-"
    yield indent(_expression(rule.expr, options), "    ")
    if isinstance(rule, Alert):
        if rule.lasting:
            yield f"  for: {rule.lasting}"
        yield "  annotations:"
        for name, template in rule.annotations.items():
            yield f"    {name}: >-"
            yield indent(_annotation(template), "      ")
        base = options.runbook_base.rstrip("/")
        yield f"    runbook_url: {_quoted(f'{base}/{rule.name}.md')}"


def _expression(expr: str, options: Options) -> str:
    def select(found: re.Match[str]) -> str:
        return f"{found[1]}{{{', '.join(filter(None, (found[2], options.selector)))}}}"

    numbers = {name: each.default for name, each in THRESHOLDS.items()} | options.thresholds
    words = PHRASES | {name: f"{number:g}" for name, number in numbers.items()}
    words["xpu_timer_job_label"] = options.xpu_timer_job_label or "job_name"
    text = Template(dedent(expr).strip()).safe_substitute(words)  # which leaves label_replace's $1
    return _SCRAPED.sub(select, text) if options.selector else text


def _annotation(template: str) -> str:
    text = dedent(template).strip()
    if "AS_TEXT" in text:
        text = f"{UNSAFE}\n{text}"
    for word, phrase in TEMPLATE_PHRASES.items():
        text = text.replace(word, phrase)
    return text


def _comment(text: str) -> list[str]:
    return [f"# {line}" for line in wrap(" ".join(text.split()), 92)]


def _quoted(value: str | dict[str, str]) -> str:
    return json.dumps(value, ensure_ascii=False)
