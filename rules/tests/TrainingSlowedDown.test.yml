# A job that usually makes 60 steps a minute.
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
  - name: half speed after an hour
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x100
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x100
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x100
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x60 3630+30x39
    alert_rule_test:
      - {eval_time: 75m, alertname: TrainingSlowedDown, exp_alerts: []}
      - eval_time: 80m
        alertname: TrainingSlowedDown
        exp_alerts:
          - exp_labels: {run: llm, world: "1", severity: warning}
            exp_annotations:
              summary: 'The job makes 50% of its usual steps a second.'
              runbook_url: 'rules/runbooks/TrainingSlowedDown.md'

  - name: a little slower
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x100
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x100
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x100
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x60 3650+50x39
    alert_rule_test:
      - {eval_time: 100m, alertname: TrainingSlowedDown, exp_alerts: []}

  - name: a pause of 20 minutes
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x100
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x100
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x100
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x60 3600x19 3660+60x19
    alert_rule_test:
      - {eval_time: 78m, alertname: TrainingSlowedDown, exp_alerts: []}
      - {eval_time: 80m, alertname: TrainingSlowedDown, exp_alerts: []}
      - {eval_time: 82m, alertname: TrainingSlowedDown, exp_alerts: []}
      - {eval_time: 84m, alertname: TrainingSlowedDown, exp_alerts: []}

  - name: too little history
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x45
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x45
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x45
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x15 930+30x29
    alert_rule_test:
      - {eval_time: 35m, alertname: TrainingSlowedDown, exp_alerts: []}
      - {eval_time: 45m, alertname: TrainingSlowedDown, exp_alerts: []}
