# Written by `hang-exporter pack`, whose options set the thresholds and labels below.
groups:
  # For jobs that run xpu_timer. With no XPU_TIMER_COMMON_HANG series these rules do nothing.
  - name: hang-exporter-xpu-timer
    rules:
      # Each rank's flag, with its job's name as `run`.
      - record: hang:xpu_timer:rank
        labels: {"named_by": "label"}
        expr: |-
          max by (run, rank, pod_name, instance) (label_replace(
            XPU_TIMER_COMMON_HANG{job_name!~"|NOT_SET|unknown|UNKNOWN"},
            "run", "$1", "job_name", "(.*)"))

      # A job with no name goes by its pods' names, less their role and number: those in `pod_name`,
      # or else in Kubernetes' `pod`. With neither, it is NOT_SET.
      - record: hang:xpu_timer:rank
        labels: {"named_by": "pod"}
        expr: |-
          max by (run, rank, pod_name, instance) (label_replace(label_replace(label_replace(
            XPU_TIMER_COMMON_HANG{job_name=~"|NOT_SET|unknown|UNKNOWN"}, "run", "NOT_SET", "", ""),
            "run", "$1", "pod", "(.+?)(?:-(?:edljob|master|worker|launcher|chief|node))*(?:-[0-9]+)+(?:-[a-z0-9]{5})?"),
            "run", "$1", "pod_name", "(.+?)(?:-(?:edljob|master|worker|launcher|chief|node))*(?:-[0-9]+)+(?:-[a-z0-9]{5})?"))

      # A job that has the exporter too gets the exporter's page, which says more.
      - alert: TrainingHung
        labels: {"severity": "critical", "world": "xpu_timer"}
        expr: |-
          count by (run) (hang:xpu_timer:rank) and min by (run) (hang:xpu_timer:rank) == 1
          unless on (run) hang:watcher:live
        for: 5m
        annotations:
          summary: >-
            xpu_timer has reported a hang on all {{ printf "%.0f" $value }} ranks for 5 minutes.
          cause: >-
            unknown
          blame: >-
            unknown
          evidence: >-
            xpu_timer names no culprit.
          culprits: >-
            unknown
          site: >-
            unknown
          runbook_url: "rules/runbooks/TrainingHung.md"

      # The ranks that report a hang are waiting, and the others may be what they wait for. If a
      # rank's number occurs twice, several jobs share the name, and nobody is suspected.
      - alert: TrainingPartlyHung
        labels: {"severity": "warning", "world": "xpu_timer"}
        expr: |-
          count by (run) (hang:xpu_timer:rank == 0) and max by (run) (hang:xpu_timer:rank) == 1
          unless on (run) hang:watcher:live
        for: 5m
        annotations:
          summary: >-
            {{- if printf "count by (rank) (hang:xpu_timer:rank{run=%q}) > 1" $labels.run | query -}}
              xpu_timer reports a hang in one of several jobs with the same name. Set ENV_ARGO_WORKFLOW_NAME in each job to tell them apart.
            {{- else -}}
              xpu_timer reports a hang on all but {{ printf "%.0f" $value }} of the ranks. Suspect those.
            {{- end -}}
          suspects: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- if printf "count by (rank) (hang:xpu_timer:rank{run=%q}) > 1" $labels.run | query }}unknown{{ else -}}
              {{- range $i, $each := printf "topk(16, hang:xpu_timer:rank{run=%q} == 0)" $labels.run | query | sortByLabel "rank" -}}
                {{- if $i }}, {{ end }}{{ .Labels.rank | reReplaceAll $unsafe "?$1" }}{{ with .Labels.pod_name }} ({{ . | reReplaceAll $unsafe "?$1" }}){{ end }}
              {{- end -}}
            {{- end -}}
          runbook_url: "rules/runbooks/TrainingPartlyHung.md"
