# Three restarts in 30 minutes are a loop.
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
  - name: new attempts
    interval: 1m
    input_series:
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1 2 3
      - series: pytorch_steps_total{run="llm", world="1", attempt="1", rank="0"}
        values: _x3 1 2 3
      - series: pytorch_steps_total{run="llm", world="1", attempt="2", rank="0"}
        values: _x6 1 2 3
      - series: pytorch_steps_total{run="llm", world="1", attempt="3", rank="0"}
        values: _x9 1+1x40
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="3", rank="0", host="node-a"}
        values: _x9 1000+60x40
      - series: pytorch_rank_state{run="llm", world="1", attempt="3", rank="0", host="node-a", state="running"}
        values: _x9 1000+60x40
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="3", rank="0"}
        values: 0x50
    alert_rule_test:
      - {eval_time: 8m, alertname: TrainingRestartLoop, exp_alerts: []}
      - eval_time: 10m
        alertname: TrainingRestartLoop
        exp_alerts:
          - exp_labels: {run: llm, severity: warning}
            exp_annotations:
              summary: 'The job restarted 3 times in 30 minutes.'
              runbook_url: 'rules/runbooks/TrainingRestartLoop.md'
      - {eval_time: 40m, alertname: TrainingRestartLoop, exp_alerts: []}

  - name: new pods, each with attempt 0
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x12
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x12
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x12
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1 2 3 1 2 3 1 2 3 1 2 3 4
    alert_rule_test:
      - {eval_time: 8m, alertname: TrainingRestartLoop, exp_alerts: []}
      - eval_time: 9m
        alertname: TrainingRestartLoop
        exp_alerts:
          - exp_labels: {run: llm, severity: warning}
            exp_annotations:
              summary: 'The job restarted 3 times in 30 minutes.'
              runbook_url: 'rules/runbooks/TrainingRestartLoop.md'

  - name: one restart
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x12
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x12
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x12
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 1+1x5 1+1x6
    alert_rule_test:
      - {eval_time: 12m, alertname: TrainingRestartLoop, exp_alerts: []}
