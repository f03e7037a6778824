# xpu_timer reports a hang on some of a job's ranks.
rule_files: [../*.rules.yml]
evaluation_interval: 1m
group_eval_order:
  - hang-exporter-watchers
  - hang-exporter-hardware
  - hang-exporter
  - hang-exporter-warnings
  - hang-exporter-slow-warnings
  - hang-exporter-failures
  - hang-exporter-hosts
  - hang-exporter-xpu-timer

tests:
  - name: the others are the suspects
    interval: 1m
    input_series:
      - series: XPU_TIMER_COMMON_HANG{job_name="llm", rank="0", local_rank="0", pod_name="llm-0", ip="192.0.2.1"}
        values: 0 1x9
      - series: XPU_TIMER_COMMON_HANG{job_name="llm", rank="1", local_rank="0", pod_name="llm-1", ip="192.0.2.2"}
        values: 0x10
      - series: XPU_TIMER_COMMON_HANG{job_name="llm", rank="2", local_rank="0", pod_name="llm-2", ip="192.0.2.3"}
        values: 0x10
      - series: XPU_TIMER_COMMON_HANG{job_name="healthy", rank="0", local_rank="0", pod_name="healthy-0", ip="192.0.2.1"}
        values: 0x10
      - series: XPU_TIMER_COMMON_HANG{job_name="all", rank="0", local_rank="0", pod_name="all-0", ip="192.0.2.1"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 5m, alertname: TrainingPartlyHung, exp_alerts: []}
      - eval_time: 6m
        alertname: TrainingPartlyHung
        exp_alerts:
          - exp_labels: {run: llm, world: xpu_timer, severity: warning}
            exp_annotations:
              summary: 'xpu_timer reports a hang on all but 2 of the ranks. Suspect those.'
              suspects: '1 (llm-1), 2 (llm-2)'
              runbook_url: 'rules/runbooks/TrainingPartlyHung.md'

  - name: ranks that report a hang for less than 5 minutes
    interval: 1m
    input_series:
      - series: XPU_TIMER_COMMON_HANG{job_name="llm", rank="0"}
        values: 0 1 1 1 1 0x5
      - series: XPU_TIMER_COMMON_HANG{job_name="llm", rank="1"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 4m, alertname: TrainingPartlyHung, exp_alerts: []}
      - {eval_time: 7m, alertname: TrainingPartlyHung, exp_alerts: []}

  - name: jobs with no name are told apart by their pods
    interval: 1m
    input_series:
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="0", pod_name="llm-7b-master-0"}
        values: 1x10
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="1", pod_name="llm-7b-worker-0"}
        values: 1x10
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="0", pod_name="NOT_SET", pod="vit-node-0-0-x7k2p"}
        values: 1x10
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="0", pod_name="healthy-edljob-worker-0"}
        values: 0x10
    alert_rule_test:
      - {eval_time: 6m, alertname: TrainingPartlyHung, exp_alerts: []}
    promql_expr_test:
      - expr: group by (run) (ALERTS{alertname="TrainingHung", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{run="llm-7b"}', value: 1}, {labels: '{run="vit"}', value: 1}]

  - name: jobs that nothing tells apart get advice, and no healthy rank is suspected
    interval: 1m
    input_series:
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="0", pod_name="NOT_SET", instance="a:18889"}
        values: 1x10
      - series: XPU_TIMER_COMMON_HANG{job_name="NOT_SET", rank="0", pod_name="NOT_SET", instance="b:18889"}
        values: 0x10
    alert_rule_test:
      - eval_time: 6m
        alertname: TrainingPartlyHung
        exp_alerts:
          - exp_labels: {run: NOT_SET, world: xpu_timer, severity: warning}
            exp_annotations:
              summary: 'xpu_timer reports a hang in one of several jobs with the same name. Set ENV_ARGO_WORKFLOW_NAME in each job to tell them apart.'
              suspects: 'unknown'
              runbook_url: 'rules/runbooks/TrainingPartlyHung.md'
