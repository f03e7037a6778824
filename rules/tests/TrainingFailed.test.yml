# A job that dies pushes one sample.
rule_files: [../*.rules.yml]
evaluation_interval: 1m

tests:
  - name: the earlier of two nodes' first ranks
    interval: 1m
    input_series:
      - series: pytorch_rank_failed_time_seconds{run="llm", world="1", attempt="0", rank="9", host="node-b", slurm_job_id="77", how="died of SIGSEGV", site="/job/train.py:88", blame="unknown", trace_id="4bf92f35"}
        values: _ _ 1000
      - series: pytorch_rank_failed_time_seconds{run="llm", world="1", attempt="0", rank="1", host="node-a", slurm_job_id="77", how="raised OSError", blame="code", trace_id="00f067aa"}
        values: _ _ 1004
    alert_rule_test:
      - {eval_time: 1m, alertname: TrainingFailed, exp_alerts: []}
      - eval_time: 3m
        alertname: TrainingFailed
        exp_alerts:
          - exp_labels: {run: llm, world: "1", severity: warning, slurm_job_id: "77"}
            exp_annotations:
              summary: 'Rank 9 on node-b failed first: it died of SIGSEGV at train.py:88.'
              blame: 'unknown'
              site: '/job/train.py:88'
              trace_id: '4bf92f35'
              runbook_url: 'rules/runbooks/TrainingFailed.md'
      - {eval_time: 8m, alertname: TrainingFailed, exp_alerts: []}

  - name: a job that only vanishes
    interval: 1m
    input_series:
      - series: pytorch_rank_state{run="llm", world="1", attempt="0", rank="0", host="node-a", state="dead"}
        values: 1000+60x2
    alert_rule_test:
      - {eval_time: 3m, alertname: TrainingFailed, exp_alerts: []}
