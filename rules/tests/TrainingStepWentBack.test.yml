# The step number falls between the fifth and the sixth minute.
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
  - name: counted by the watcher, and made up before the next scrape
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x20
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x20
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x20
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1+1x20
      - series: pytorch_step{run="llm", world="1", attempt="0", rank="0"}
        values: 0+100x5 510+100x14
      - series: pytorch_step_backs_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0x5 1x14
    alert_rule_test:
      - {eval_time: 5m, alertname: TrainingStepWentBack, exp_alerts: []}
      - eval_time: 6m
        alertname: TrainingStepWentBack
        exp_alerts:
          - exp_labels: {run: llm, severity: warning}
            exp_annotations:
              summary: 'The step number went back in the last 10 minutes. It is now 510.'
              runbook_url: 'rules/runbooks/TrainingStepWentBack.md'
      - {eval_time: 17m, alertname: TrainingStepWentBack, exp_alerts: []}

  - name: seen only in the number, after a requeue
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x20
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x20
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x20
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1+1x20
      - series: pytorch_step{run="llm", world="1", attempt="0", rank="0"}
        values: 0+100x5 300+100x14
      - series: pytorch_step_backs_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 5m, alertname: TrainingStepWentBack, exp_alerts: []}
      - eval_time: 6m
        alertname: TrainingStepWentBack
        exp_alerts:
          - exp_labels: {run: llm, severity: warning}
            exp_annotations:
              summary: 'The step number went back in the last 10 minutes. It is now 300.'
              runbook_url: 'rules/runbooks/TrainingStepWentBack.md'

  - name: an old step back, and an old attempt's higher step
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x20
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x20
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x20
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1+1x20
      - series: pytorch_step{run="llm", world="1", attempt="0", rank="0"}
        values: 0+100x20
      - series: pytorch_step_backs_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1x20
      - series: pytorch_step{run="llm", world="1", attempt="9", rank="0"}
        values: 9000x20
      - series: pytorch_steps_total{run="llm", world="1", attempt="9", rank="0"}
        values: 9000x20
    alert_rule_test:
      - {eval_time: 2m, alertname: TrainingStepWentBack, exp_alerts: []}
      - {eval_time: 6m, alertname: TrainingStepWentBack, exp_alerts: []}
      - {eval_time: 20m, alertname: TrainingStepWentBack, exp_alerts: []}
