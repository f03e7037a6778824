# Samples are 30 s apart.
rule_files: [../*.rules.yml]
evaluation_interval: 30s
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
  - name: a dump that starts at 3 minutes and returns at 6
    interval: 30s
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+30x16
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+30x16
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x16
      - series: pytorch_wait_busy_seconds_total{run="llm", world="1", attempt="0", rank="0", counter="pytorch.wait_counter.FlightRecorder__dump"}
        values: 0x6 30+30x5 180x3
      - series: pytorch_wait_active{run="llm", world="1", attempt="0", rank="0", counter="pytorch.wait_counter.FlightRecorder__dump"}
        values: 0x6 1x5 0x3
    alert_rule_test:
      - {eval_time: 3m30s, alertname: TrainingDumpStuck, exp_alerts: []}
      - eval_time: 4m30s
        alertname: TrainingDumpStuck
        exp_alerts:
          - exp_labels: {run: llm, world: "1", severity: warning, counter: pytorch.wait_counter.FlightRecorder__dump}
            exp_annotations:
              summary: 'pytorch.wait_counter.FlightRecorder__dump does not return on rank 0.'
              runbook_url: 'rules/runbooks/TrainingDumpStuck.md'
      - {eval_time: 7m, alertname: TrainingDumpStuck, exp_alerts: []}

  - name: short dumps that every scrape happens to meet
    interval: 30s
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+30x16
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+30x16
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x16
      - series: pytorch_wait_busy_seconds_total{run="llm", world="1", attempt="0", rank="0", counter="hang_exporter.dump.py_spy"}
        values: 0+1x16
      - series: pytorch_wait_active{run="llm", world="1", attempt="0", rank="0", counter="hang_exporter.dump.py_spy"}
        values: 1x16
    alert_rule_test:
      - {eval_time: 8m, alertname: TrainingDumpStuck, exp_alerts: []}

  - name: a busy counter that is no dump
    interval: 30s
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+30x16
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="running"}
        values: 1000+30x16
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0x16
      - series: pytorch_wait_busy_seconds_total{run="llm", world="1", attempt="0", rank="0", counter="checkpoint"}
        values: 0+30x16
      - series: pytorch_wait_active{run="llm", world="1", attempt="0", rank="0", counter="checkpoint"}
        values: 1x16
    alert_rule_test:
      - {eval_time: 8m, alertname: TrainingDumpStuck, exp_alerts: []}
