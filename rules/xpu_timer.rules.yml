# The same page for jobs that run xpu_timer instead of the exporter. With no XPU_TIMER_COMMON_HANG
# series these rules do nothing. Of the other files they need only thresholds.rules.yml.
groups:
  - name: hang-exporter-xpu-timer
    rules:
      # A job that has the exporter too gets the exporter's page, which says more.
      - record: hang:xpu_timer:rank
        expr: >
          label_replace(
            max by (job_name, rank, pod_name) (XPU_TIMER_COMMON_HANG{job_name!=""}),
            "run", "$1", "job_name", "(.*)")
          unless on (run) hang:watcher:live

      - alert: TrainingHung
        expr: count by (run) (hang:xpu_timer:rank) and min by (run) (hang:xpu_timer:rank) == 1
        for: 5m
        labels:
          severity: critical
          world: xpu_timer
        annotations:
          summary: xpu_timer has reported a hang on all {{ printf "%.0f" $value }} ranks for 5 minutes.
          cause: unknown
          culprits: unknown
          site: unknown
          runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingHung.md'

      # The ranks that report a hang are waiting. The ones that do not may be what they wait for.
      - alert: TrainingPartlyHung
        expr: >
          count by (run) (hang:xpu_timer:rank == 0) and max by (run) (hang:xpu_timer:rank) == 1
        for: 5m
        labels:
          severity: warning
          world: xpu_timer
        annotations:
          summary: xpu_timer reports a hang on all but {{ printf "%.0f" $value }} of the ranks. Suspect those.
          suspects: >-
            {{- range $i, $each := printf "topk(16, hang:xpu_timer:rank{run=%q} == 0)" $labels.run | query | sortByLabel "rank" -}}
              {{- if $i }}, {{ end }}{{ .Labels.rank }}{{ with .Labels.pod_name }} ({{ . }}){{ end }}
            {{- end -}}
          runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingPartlyHung.md'
