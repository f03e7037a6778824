# The rank waits from 0 s on. The idle limit is 30 s, and the remote limit 120 s.
rule_files: [../*.rules.yml]
evaluation_interval: 5s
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
  - name: a silent service, until it is a page instead
    interval: 5s
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+5x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="idle"}
        values: 1000+5x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0+5x30
      - series: pytorch_rank_stalled_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0+5x30
      - series: pytorch_rank_idle_limit_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 120x30
      - series: pytorch_rank_warn_limit_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 30x30
      - series: pytorch_world_size{run="llm", world="1", attempt="0", rank="0"}
        values: 1x30
      - series: pytorch_rank_site{run="llm", world="1", attempt="0", rank="0", site="/job/train.py:88", waits_for="a reply from 10.0.0.7:8000"}
        values: 1000+5x30
    alert_rule_test:
      - {eval_time: 25s, alertname: TrainingWaitingOnService, exp_alerts: []}
      - eval_time: 30s
        alertname: TrainingWaitingOnService
        exp_alerts:
          - exp_labels: {run: llm, world: "1", severity: warning}
            exp_annotations:
              summary: 'Rank 0 waits for a reply from 10.0.0.7:8000 at train.py:88. No progress for 30s.'
              runbook_url: 'rules/runbooks/TrainingWaitingOnService.md'
      - {eval_time: 125s, alertname: TrainingWaitingOnService, exp_alerts: []}

  - name: a service that keeps answering
    interval: 5s
    input_series:
      - series: pytorch_rank_heartbeat_seconds{run="llm", world="1", attempt="0", rank="0", host="node-a"}
        values: 1000+5x30
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="idle"}
        values: 1000+5x30
      - series: pytorch_rank_quiet_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 3x30
      - series: pytorch_rank_stalled_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 0+5x30
      - series: pytorch_rank_idle_limit_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 120x30
      - series: pytorch_rank_warn_limit_seconds{run="llm", world="1", attempt="0", rank="0"}
        values: 30x30
      - series: pytorch_world_size{run="llm", world="1", attempt="0", rank="0"}
        values: 1x30
      - series: pytorch_rank_site{run="llm", world="1", attempt="0", rank="0", site="/job/train.py:88", waits_for="a reply from 10.0.0.7:8000"}
        values: 1000+5x30
    alert_rule_test:
      - {eval_time: 60s, alertname: TrainingWaitingOnService, exp_alerts: []}
      - {eval_time: 140s, alertname: TrainingWaitingOnService, exp_alerts: []}
