# A component must fail for five minutes.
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
  - name: stacks cannot be taken
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x10
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x10
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x10
      - series: hang_exporter_failing{run="llm", world="1", attempt="0", rank="0", component="stacks"}
        values: 0 0 1x8
    alert_rule_test:
      - {eval_time: 6m, alertname: HangExporterDegraded, exp_alerts: []}
      - eval_time: 7m
        alertname: HangExporterDegraded
        exp_alerts:
          - exp_labels: {run: llm, component: stacks, severity: warning}
            exp_annotations:
              summary: 'The exporter''s stacks component is failing, so a hang may be reported late or with less detail.'
              runbook_url: 'rules/runbooks/HangExporterDegraded.md'

  - name: a brief failure
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+60x10
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+60x10
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x10
      - series: hang_exporter_failing{run="llm", world="1", attempt="0", rank="0", component="stacks"}
        values: 0 0 1 0x7
    alert_rule_test:
      - {eval_time: 4m, alertname: HangExporterDegraded, exp_alerts: []}
      - {eval_time: 10m, alertname: HangExporterDegraded, exp_alerts: []}

  - name: the last word of a watcher that has gone
    interval: 1m
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000 1060 1120x8
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000 1060 1120x8
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x10
      - series: hang_exporter_failing{run="llm", world="1", attempt="0", rank="0", component="stacks"}
        values: 0 0 1x8
    alert_rule_test:
      - {eval_time: 7m, alertname: HangExporterDegraded, exp_alerts: []}
      - {eval_time: 10m, alertname: HangExporterDegraded, exp_alerts: []}
