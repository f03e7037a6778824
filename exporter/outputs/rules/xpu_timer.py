"""The same page for jobs that run xpu_timer instead of the exporter."""

from exporter.outputs.rules.parts import Alert, Group, Record

# What xpu_timer's versions put in a label whose variable is not set.
_UNSET = '"|NOT_SET|unknown|UNKNOWN"'
# As training operators name their pods: JOB-worker-3, JOB-edljob-worker-3, JOB-node-0-3-x7k2p.
_POD = '"(.+?)(?:-(?:edljob|master|worker|launcher|chief|node))*(?:-[0-9]+)+(?:-[a-z0-9]{5})?"'

_RULES = (
    Record(
        "hang:xpu_timer:rank",
        "Each rank's flag, with its job's name as `run`.",
        f"""
        max by (run, rank, pod_name, instance) (label_replace(
          XPU_TIMER_COMMON_HANG{{$xpu_timer_job_label!~{_UNSET}}},
          "run", "$1", "$xpu_timer_job_label", "(.*)"))
        """,
        {"named_by": "label"},
    ),
    Record(
        "hang:xpu_timer:rank",
        """A job with no name goes by its pods' names, less their role and number: those in
        `pod_name`, or else in Kubernetes' `pod`. With neither, it is NOT_SET.""",
        f"""
        max by (run, rank, pod_name, instance) (label_replace(label_replace(label_replace(
          XPU_TIMER_COMMON_HANG{{$xpu_timer_job_label=~{_UNSET}}}, "run", "NOT_SET", "", ""),
          "run", "$1", "pod", {_POD}),
          "run", "$1", "pod_name", {_POD}))
        """,
        {"named_by": "pod"},
    ),
    Alert(
        "TrainingHung",
        "A job that has the exporter too gets the exporter's page, which says more.",
        """
        count by (run) (hang:xpu_timer:rank) and min by (run) (hang:xpu_timer:rank) == 1
        unless on (run) hang:watcher:live
        """,
        {
            "summary": """
            xpu_timer has reported a hang on all {{ printf "%.0f" $value }} ranks for 5 minutes.
            """,
            "cause": "unknown",
            "blame": "unknown",
            "evidence": "xpu_timer names no culprit.",
            "culprits": "unknown",
            "site": "unknown",
        },
        {"severity": "critical", "world": "xpu_timer"},
        lasting="5m",
    ),
    Alert(
        "TrainingPartlyHung",
        """The ranks that report a hang are waiting, and the others may be what they wait for. If a
        rank's number occurs twice, several jobs share the name, and nobody is suspected.""",
        """
        count by (run) (hang:xpu_timer:rank == 0) and max by (run) (hang:xpu_timer:rank) == 1
        unless on (run) hang:watcher:live
        """,
        {
            "summary": """
            {{- if printf "count by (rank) (hang:xpu_timer:rank{run=%q}) > 1" $labels.run | query -}}
              xpu_timer reports a hang in one of several jobs with the same name. Set ENV_ARGO_WORKFLOW_NAME in each job to tell them apart.
            {{- else -}}
              xpu_timer reports a hang on all but {{ printf "%.0f" $value }} of the ranks. Suspect those.
            {{- end -}}
            """,
            "suspects": """
            {{- if printf "count by (rank) (hang:xpu_timer:rank{run=%q}) > 1" $labels.run | query }}unknown{{ else -}}
              {{- range $i, $each := printf "topk(16, hang:xpu_timer:rank{run=%q} == 0)" $labels.run | query | sortByLabel "rank" -}}
                {{- if $i }}, {{ end }}{{ .Labels.rank | AS_TEXT }}{{ with .Labels.pod_name }} ({{ . | AS_TEXT }}){{ end }}
              {{- end -}}
            {{- end -}}
            """,
        },
        {"severity": "warning", "world": "xpu_timer"},
        lasting="5m",
    ),
)

GROUP = Group(
    "hang-exporter-xpu-timer",
    "For jobs that run xpu_timer. With no XPU_TIMER_COMMON_HANG series these rules do nothing.",
    _RULES,
)
