# The pages' ranks are given. Pods have names of their own, on one machine.
rule_files: [../*.rules.yml]
evaluation_interval: 30s
group_eval_order: [hang-exporter-hardware, hang-exporter-hosts]

tests:
  - name: three runs
    interval: 30s
    input_series:
      - {series: 'pytorch_host_info{run="a", world="1", host="a-0", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="b", world="1", host="b-3", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="c", world="1", host="c-1", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="c", world="1", host="c-0", machine="node-a"}', values: 1x20}
      - {series: 'hang:job:named_rank{run="a", world="1", host="a-0", cause="absent"}', values: 1 stale}
      - {series: 'hang:job:named_rank{run="b", world="1", host="b-3", cause="absent"}', values: _x4 1 stale}
      - {series: 'hang:job:named_rank{run="c", world="1", host="c-1", cause="absent"}', values: _x16 1 stale}
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingHostBlamedOften, exp_alerts: []}
      - eval_time: 20m
        alertname: TrainingHostBlamedOften
        exp_alerts:
          - exp_labels: {machine: node-b, severity: warning}
            exp_annotations:
              summary: 'Host node-b has held the culprit of a hang in 3 different runs within a week.'
              runbook_url: 'rules/runbooks/TrainingHostBlamedOften.md'

  - name: one run twice, another once, and a hang with no culprit
    interval: 30s
    input_series:
      - {series: 'pytorch_host_info{run="a", world="1", host="node-b", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="a", world="2", host="node-b", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="b", world="1", host="node-b", machine="node-b"}', values: 1x20}
      - {series: 'pytorch_host_info{run="c", world="1", host="node-b", machine="node-b"}', values: 1x20}
      - {series: 'hang:job:named_rank{run="a", world="1", host="node-b", cause="absent"}', values: 1 stale}
      - {series: 'hang:job:named_rank{run="a", world="2", host="node-b", cause="absent"}', values: _x4 1 stale}
      - {series: 'hang:job:named_rank{run="b", world="1", host="node-b", cause="absent"}', values: _x4 1 stale}
      - {series: 'hang:job:named_rank{run="c", world="1", host="node-b", cause="transport"}', values: _x8 1 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: TrainingHostBlamedOften, exp_alerts: []}
