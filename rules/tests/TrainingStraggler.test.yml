# Each value is a rank's seconds in collectives, a minute apart.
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
  - name: the rank with the shortest waits
    interval: 1m
    input_series:
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="0", group="default_pg"}
        values: 0+18x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="1", host="node-b"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="1", host="node-b", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="1"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="1", group="default_pg"}
        values: 0+3x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="2", host="node-c"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="2", host="node-c", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="2"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="2", group="default_pg"}
        values: 0+18x30
    alert_rule_test:
      - {eval_time: 10m, alertname: TrainingStraggler, exp_alerts: []}
      - eval_time: 12m
        alertname: TrainingStraggler
        exp_alerts:
          - exp_labels: {run: llm, world: "1", severity: warning}
            exp_annotations:
              summary: 'Rank 1 on node-b keeps arriving last: the median rank spends 25% of its time waiting for it.'
              runbook_url: 'rules/runbooks/TrainingStraggler.md'

  - name: all wait alike
    interval: 1m
    input_series:
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="0", group="default_pg"}
        values: 0+18x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="1", host="node-b"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="1", host="node-b", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="1"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="1", group="default_pg"}
        values: 0+17x30
    alert_rule_test:
      - {eval_time: 30m, alertname: TrainingStraggler, exp_alerts: []}

  - name: it costs the others too little
    interval: 1m
    input_series:
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="0", group="default_pg"}
        values: 0+2x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="1", host="node-b"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="1", host="node-b", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="1"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="1", group="default_pg"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 30m, alertname: TrainingStraggler, exp_alerts: []}

  - name: one long checkpoint
    interval: 1m
    input_series:
      - series: pytorch_steps_total{run="llm", world="1", attempt="0", rank="0"}
        values: 0+60x30
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="0", group="default_pg"}
        values: 0x5 240x24
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="1", host="node-b"}
        values: 1000+60x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="1", host="node-b", state="running"}
        values: 1000+60x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="1"}
        values: 0x30
      - series: pytorch_collectives_seconds_total{run="llm", world="1", attempt="0", rank="1", group="default_pg"}
        values: 0x30
    alert_rule_test:
      - {eval_time: 11m, alertname: TrainingStraggler, exp_alerts: []}
      - {eval_time: 15m, alertname: TrainingStraggler, exp_alerts: []}
      - {eval_time: 17m, alertname: TrainingStraggler, exp_alerts: []}
      - {eval_time: 30m, alertname: TrainingStraggler, exp_alerts: []}
