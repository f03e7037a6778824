"""The alerting rules, from which `rules/*.rules.yml` and the PrometheusRule are written."""

from exporter.outputs.rules import cost, failures, hardware, paging, warnings, watchers, xpu_timer
from exporter.outputs.rules.options import Options
from exporter.outputs.rules.render import prometheus_rule, rule_file

_FILES = {
    "hang": (watchers.GROUP, hardware.GROUP, paging.GROUP),
    "warnings": (
        warnings.GROUP,
        warnings.SLOW_GROUP,
        failures.GROUP,
        hardware.HOSTS_GROUP,
        cost.GROUP,
    ),
    "xpu_timer": (xpu_timer.GROUP,),
}


def files(options: Options) -> dict[str, str]:
    """The text of each file that holds rules, by its path in the pack."""
    texts = {f"rules/{name}.rules.yml": rule_file(each, options) for name, each in _FILES.items()}
    groups = [group for each in _FILES.values() for group in each]
    return texts | {"deploy/kubernetes/prometheusrule.yaml": prometheus_rule(groups, options)}
