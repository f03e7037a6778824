"""The warning about a job that has died."""

from exporter.outputs.rules.parts import Alert, Group

_FIRST = """
    {{- THIS_JOB -}}
    {{- range printf "bottomk(1, last_over_time(pytorch_rank_failed_time_seconds{%s}[5m]))" $job | query -}}"""


def _of_the_first(template: str) -> str:
    return f"{_FIRST}\n      {template}\n    {{{{- end -}}}}"


GROUP = Group(
    "hang-exporter-failures",
    "A job that has died reports once, so this looks back.",
    (
        Alert(
            "TrainingFailed",
            "Each node names its own first rank. If several do, their clocks decide.",
            "group by ($job, $scheduler) (last_over_time(pytorch_rank_failed_time_seconds[5m]))",
            {
                "summary": _of_the_first(
                    "Rank {{ .Labels.rank }} on {{ .Labels.host | AS_TEXT }} failed first:"
                    " it {{ .Labels.how | AS_TEXT }}"
                    '{{ with .Labels.site }} at {{ reReplaceAll "(?s).*/" "" . | AS_TEXT }}{{ end }}.'
                ),
                "blame": _of_the_first("{{ .Labels.blame }}"),
                "site": _of_the_first('{{ or .Labels.site "unknown" | AS_TEXT }}'),
                "trace_id": _of_the_first("{{ .Labels.trace_id }}"),
            },
        ),
    ),
)
