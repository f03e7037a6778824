# Written by `hang-exporter pack`, whose options set the thresholds and labels below.
groups:
  # Alerts that warn and never page. They build on the live ranks of hang.rules.yml.
  - name: hang-exporter-warnings
    rules:
      # The job has been held up for longer than the idle limit, but by real work.
      - alert: TrainingWaitingOnBusyRank
        labels: {"severity": "warning"}
        expr: |-
          hang:job:stalled_seconds >= max by (run, world) (pytorch_rank_idle_limit_seconds and on (run, world, attempt, instance, rank) (
            hang:rank:awaited or pytorch_rank_phase
            unless pytorch_rank_phase < on (run, world, attempt, instance) group_left () hang:node:oldest_heartbeat))
          <= max by (run, world) (pytorch_rank_stalled_seconds unless on (run, world, attempt, instance) hang:watcher:gone)
          and on (run, world) hang:rank:awaited{state="busy"}
          unless on (run, world) (hang:job:named_rank or pytorch_rank_ending == 1 unless on (run, world, attempt, instance) hang:watcher:gone)
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "topk(1, hang:rank:awaited{%s, state='busy'})" $job | query -}}
              Rank {{ .Labels.rank }} on {{ .Labels.host | reReplaceAll $unsafe "?$1" }} is busy
              {{- range printf "hang:rank:site{%s, rank=%q, site!=''}" $job .Labels.rank | query }} at {{ reReplaceAll "(?s).*/" "" .Labels.site | reReplaceAll $unsafe "?$1" }}{{ end -}}
            {{- end }} and has kept the others waiting for {{ printf "%.0f" $value | humanizeDuration }}.
            {{- range printf "min(pytorch_rank_timeout_left_seconds{%s} and on (attempt, instance, rank) hang:rank:waiting{%s})" $job $job | query }}
            Their collective times out in {{ printf "%.0f" .Value | humanizeDuration }}.
            {{- end -}}
          runbook_url: "rules/runbooks/TrainingWaitingOnBusyRank.md"

      # For longer than the idle limit, a rank has had no answer from something outside the job.
      - alert: TrainingWaitingOnService
        labels: {"severity": "warning"}
        expr: |-
          hang:job:stalled_seconds >= min by (run, world) (
            pytorch_rank_warn_limit_seconds <= on (run, world, attempt, instance, rank) max by (run, world, attempt, instance, rank) (hang:rank:quiet_seconds{state!~"running|waiting"})
            and on (run, world, attempt, instance, rank) hang:rank:site{waits_for!=""})
          unless on (run, world) (hang:job:named_rank or pytorch_rank_ending == 1 unless on (run, world, attempt, instance) hang:watcher:gone)
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "topk(1, hang:rank:site{%s, waits_for!=''})" $job | query -}}
              Rank {{ .Labels.rank }} waits for {{ .Labels.waits_for | reReplaceAll $unsafe "?$1" }}
              {{- with .Labels.site }} at {{ reReplaceAll "(?s).*/" "" . | reReplaceAll $unsafe "?$1" }}{{ end -}}
            {{- end }}. No progress for {{ printf "%.0f" $value | humanizeDuration }}.
          runbook_url: "rules/runbooks/TrainingWaitingOnService.md"

      # Rank 0 stands for its world in the rules about steps.
      - record: hang:job:step
        expr: |-
          max by (run, world) (pytorch_step{rank="0"} and pytorch_steps_total{rank="0"} > 0
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})

      # Its speed, while it steps.
      - record: hang:job:steps_per_second
        expr: |-
          max by (run, world) (rate(pytorch_steps_total{rank="0"}[5m])
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0", state!~"dead|finished"}) > 0

      # The median of the last three hours, less the slowdown itself, once there is half an hour.
      - record: hang:job:usual_steps_per_second
        expr: |-
          quantile_over_time(0.5, hang:job:steps_per_second[3h] offset 15m)
          and last_over_time(hang:job:steps_per_second[3h] offset 45m)
          and hang:job:steps_per_second

      # It must last longer than any single pause can depress a five-minute rate.
      - alert: TrainingSlowedDown
        labels: {"severity": "warning"}
        expr: |-
          hang:job:steps_per_second / hang:job:usual_steps_per_second < 0.7
        for: 15m
        annotations:
          summary: >-
            The job makes {{ $value | humanizePercentage }} of its usual steps a second.
          runbook_url: "rules/runbooks/TrainingSlowedDown.md"

      # The watcher counts step backs across torchrun's restarts, which may change `world`.
      - record: hang:run:step_backs
        expr: |-
          max by (run) (pytorch_step_backs_total{rank="0"}
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})

      # After a requeue there is a new watcher, and only the step number tells. In a log the number
      # can also fall at a new progress bar, so there only the count is trusted.
      - alert: TrainingStepWentBack
        labels: {"severity": "warning"}
        expr: |-
          max by (run) (hang:job:step) and on (run) (
            hang:run:step_backs > min_over_time(hang:run:step_backs[10m])
            or hang:job:step{world!="log"} < max_over_time(hang:job:step[10m]))
        annotations:
          summary: >-
            The step number went back in the last 10 minutes. It is now {{ printf "%.0f" $value }}.
          runbook_url: "rules/runbooks/TrainingStepWentBack.md"

      # The steps that rank 0's process has made.
      - record: hang:job:steps
        expr: |-
          max by (run, world) (pytorch_steps_total{rank="0"}
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})

      # A restart shows as a new attempt or, if the launcher itself was replaced, as a count of
      # steps that starts again.
      - alert: TrainingRestartLoop
        labels: {"severity": "warning"}
        expr: |-
          (count by (run) (count by (run, attempt) (last_over_time(pytorch_steps_total{rank="0"}[30m]))) - 1
             >= 3
           or max by (run) (resets(hang:job:steps[30m])) >= 3)
          and on (run) last_over_time(hang:job:steps[5m])
        annotations:
          summary: >-
            The job restarted {{ $value }} times in 30 minutes.
          runbook_url: "rules/runbooks/TrainingRestartLoop.md"

      # It must last longer than a watcher that has gone still counts as live.
      - alert: HangExporterDegraded
        labels: {"severity": "warning"}
        expr: |-
          count by (run, component) (hang_exporter_failing == 1 and on (run, world, attempt, instance) hang:watcher:live)
        for: 5m
        annotations:
          summary: >-
            The exporter's {{ $labels.component }} component is failing, so a hang may be reported
            late or with less detail.
          runbook_url: "rules/runbooks/HangExporterDegraded.md"

  # These read minutes of samples from every rank, so they run less often.
  - name: hang-exporter-slow-warnings
    interval: 30s
    rules:
      # Seconds in collectives a second, over all of a rank's groups: within one group, a
      # straggler's partners in another group would look late too.
      - record: hang:rank:collective_share
        expr: |-
          sum by (run, world, rank) (
            rate(pytorch_collectives_seconds_total[5m]) and on (run, world, attempt, instance) hang:watcher:live)

      # That of the median rank, while the job steps.
      - record: hang:job:collective_share
        expr: |-
          quantile by (run, world) (0.5, hang:rank:collective_share) and hang:job:steps_per_second

      # The share of its steps for which other ranks block it. On a GPU that is the GPU's time.
      - record: hang:rank:waiting_share
        expr: |-
          max by (run, world, rank, stage) (avg_over_time(pytorch_rank_waiting_ratio[2m])
            and pytorch_rank_waiting_ratio and on (run, world, attempt, instance) hang:watcher:live)

      # The rank that waits least. The value is the share of time that the median rank loses.
      - record: hang:rank:straggling
        expr: |-
          topk by (run, world) (1, max by (run, world, rank) (
            # Among the ranks of its pipeline stage,
            (quantile by (run, world, stage) (0.5, hang:rank:waiting_share)
             - on (run, world, stage) group_right () bottomk by (run, world, stage) (1, hang:rank:waiting_share))
            >= 0.1
            # or step by step among those of its node, which also shows a delay that comes and goes,
            or on (run, world) (pytorch_rank_straggling_ratio >= 0.1 and on (run, world, attempt, instance) hang:watcher:live)
            # or by latencies, in a thinned job.
            or on (run, world) ((hang:job:collective_share unless on (run, world) hang:rank:waiting_share)
              - on (run, world) group_right () (
                bottomk by (run, world) (1, hang:rank:collective_share)
                < on (run, world) group_left () hang:job:collective_share * 0.5)
              >= 0.1)))
          and on (run, world) hang:job:steps_per_second

      # What its node's watcher has found, or else a kind of time that takes so much more of it than
      # of the job as to explain half the cost.
      - record: hang:rank:straggling_reason
        expr: |-
          topk by (run, world) (1,
            max by (run, world, rank, pattern, kind, site) (pytorch_rank_straggling_ratio unless on (run, world, attempt, instance) hang:watcher:gone)
              and on (run, world, rank) hang:rank:straggling
            or on (run, world) (
              (sum by (run, world, rank, kind) (rate(pytorch_time_seconds_total{kind!~"step|startup|hung"}[5m]))
               and on (run, world, rank) hang:rank:straggling)
              - on (run, world, kind) group_left () quantile by (run, world, kind) (0.5, rate(pytorch_time_seconds_total{rank!=""}[5m]))
              > on (run, world, rank) group_left () hang:rank:straggling / 2))

      # One checkpoint leaves the five-minute window before this fires.
      - alert: TrainingStraggler
        labels: {"severity": "warning"}
        expr: |-
          max by (run, world) (hang:rank:straggling)
        for: 10m
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "hang:rank:straggling{%s}" $job | query -}}
              Rank {{ .Labels.rank }}
              {{- range printf "hang:rank:quiet_seconds{%s, rank=%q}" $job .Labels.rank | query }} on {{ .Labels.host | reReplaceAll $unsafe "?$1" }}{{ end -}}
            {{- end }} keeps arriving last: the median rank spends {{ $value | humanizePercentage }} of its time waiting for it.
            {{- range printf "hang:rank:straggling_reason{%s}" $job | query -}}
              {{- if eq .Labels.pattern "moving" }} Other ranks take turns with it.{{ end }} The extra time is of the kind "{{ .Labels.kind | reReplaceAll $unsafe "?$1" }}"
              {{- with .Labels.site }}, at {{ reReplaceAll "(?s).*/" "" . | reReplaceAll $unsafe "?$1" }}{{ end }}.
            {{- end -}}
          runbook_url: "rules/runbooks/TrainingStraggler.md"

      # A dump function that has been busy for much of the last 3 minutes, and still is.
      - record: hang:rank:dump_stuck
        expr: |-
          max by (run, world, rank, counter) (
            increase(pytorch_wait_busy_seconds_total{counter=~"(?i).*dump.*"}[3m]) >= 60
            and pytorch_wait_active{counter=~"(?i).*dump.*"} > 0
            and on (run, world, attempt, instance) hang:watcher:live)

      # One alert a function, whatever the number of ranks.
      - alert: TrainingDumpStuck
        labels: {"severity": "warning"}
        expr: |-
          count by (run, world, counter) (hang:rank:dump_stuck)
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{ $labels.counter | reReplaceAll $unsafe "?$1" }} does not return on rank
            {{ range printf "topk(1, hang:rank:dump_stuck{run=%q, world=%q, counter=%q})" $labels.run $labels.world $labels.counter | query }}{{ .Labels.rank }}{{ end }}
            {{- if gt $value 1.0 }} (one of {{ printf "%.0f" $value }} such ranks){{ end }}.
          runbook_url: "rules/runbooks/TrainingDumpStuck.md"

  # A job that has died reports once, so this looks back.
  - name: hang-exporter-failures
    rules:
      # Each node names its own first rank. If several do, their clocks decide.
      - alert: TrainingFailed
        labels: {"severity": "warning"}
        expr: |-
          group by (run, world, slurm_job_id, k8s_namespace, k8s_job) (last_over_time(pytorch_rank_failed_time_seconds[5m]))
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "bottomk(1, last_over_time(pytorch_rank_failed_time_seconds{%s}[5m]))" $job | query -}}
              Rank {{ .Labels.rank }} on {{ .Labels.host | reReplaceAll $unsafe "?$1" }} failed first: it {{ .Labels.how | reReplaceAll $unsafe "?$1" }}{{ with .Labels.site }} at {{ reReplaceAll "(?s).*/" "" . | reReplaceAll $unsafe "?$1" }}{{ end }}.
            {{- end -}}
          blame: >-
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "bottomk(1, last_over_time(pytorch_rank_failed_time_seconds{%s}[5m]))" $job | query -}}
              {{ .Labels.blame }}
            {{- end -}}
          site: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "bottomk(1, last_over_time(pytorch_rank_failed_time_seconds{%s}[5m]))" $job | query -}}
              {{ or .Labels.site "unknown" | reReplaceAll $unsafe "?$1" }}
            {{- end -}}
          trace_id: >-
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- range printf "bottomk(1, last_over_time(pytorch_rank_failed_time_seconds{%s}[5m]))" $job | query -}}
              {{ .Labels.trace_id }}
            {{- end -}}
          runbook_url: "rules/runbooks/TrainingFailed.md"

  # Machines that keep holding the culprit.
  - name: hang-exporter-hosts
    interval: 30s
    rules:
      # One run that hangs again and again is more likely its own fault.
      - alert: TrainingHostBlamedOften
        labels: {"severity": "warning"}
        expr: |-
          count by (machine) (max_over_time(hang:machine:culprit[7d])) >= 3
        annotations:
          summary: >-
            {{- $unsafe := `[\p{C}\p{Zl}\p{Zp}]|<([!@#]|\w+:)` -}}
            Host {{ $labels.machine | reReplaceAll $unsafe "?$1" }} has held the culprit of a hang in {{ $value }} different runs within a week.
          runbook_url: "rules/runbooks/TrainingHostBlamedOften.md"

  # Goodput, and the GPU hours that jobs lose. The hours are right only at this interval.
  - name: hang-exporter-cost
    interval: 1m
    rules:
      # Each rank counts as one GPU. A Ray driver has none, and a log does not tell.
      - record: hang:job:gpus
        expr: |-
          max by (run, world) (pytorch_world_size{world!~"driver|log"} unless on (run, world, attempt, instance) hang:watcher:gone)

      # The share of its ranks' time that each kind has taken.
      - record: hang:job:time_ratio
        expr: |-
          sum by (run, world, kind) (rate(pytorch_time_seconds_total[5m]) unless on (run, world, attempt, instance) hang:watcher:gone)
          / on (run, world) group_left () (sum by (run, world) (rate(pytorch_time_seconds_total[5m]) unless on (run, world, attempt, instance) hang:watcher:gone) > 0)

      # A restart may change `world`.
      - record: hang:run:step
        expr: |-
          max by (run) (hang:job:step)

      # The GPUs that a job is losing now. Only the first cause that applies counts.
      - record: hang:job:lost_gpus
        labels: {"cause": "hang"}
        expr: |-
          hang:job:gpus and on (run, world) hang:job:hung

      # It has not made its first step.
      - record: hang:job:lost_gpus
        labels: {"cause": "startup"}
        expr: |-
          hang:job:gpus and on (run, world) (pytorch_steps_total{rank="0"} == 0
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})
          unless on (run, world) hang:job:hung

      # It has resumed from a checkpoint, and is below a step that it had reached before.
      - record: hang:job:lost_gpus
        labels: {"cause": "repeat"}
        expr: |-
          hang:job:gpus and on (run, world) (hang:job:step > hang:job:steps
            and on (run) hang:run:step < max_over_time(hang:run:step[3d]))
          unless on (run, world) hang:job:hung

      # A straggler costs it a share of its time.
      - record: hang:job:lost_gpus
        labels: {"cause": "straggler"}
        expr: |-
          hang:job:gpus * max by (run, world) (hang:rank:straggling)
          unless on (run, world) (hang:job:hung or (hang:job:step > hang:job:steps
            and on (run) hang:run:step < max_over_time(hang:run:step[3d])))

      # The share of its time that goes into new steps. The ranks wait for each other, so the one
      # with the least time in its steps counts. A straggler may be that same loss again.
      - record: hang:job:goodput
        expr: |-
          min by (run, world) (
            sum by (run, world, rank, host) (rate(pytorch_time_seconds_total{kind="step"}[5m]) unless on (run, world, attempt, instance) hang:watcher:gone)
            / (sum by (run, world, rank, host) (rate(pytorch_time_seconds_total{kind!~"startup|hung"}[5m]) unless on (run, world, attempt, instance) hang:watcher:gone) > 0)
            or 1 - hang:job:lost_gpus / on (run, world) group_left () hang:job:gpus)
          and hang:job:gpus

      # Those of the jobs whose goodput is known.
      - record: hang:fleet:gpus
        expr: |-
          sum(hang:job:gpus and hang:job:goodput)

      # Those that make new steps.
      - record: hang:fleet:useful_gpus
        expr: |-
          sum(hang:job:gpus * hang:job:goodput)

      # Over the last week.
      - record: hang:fleet:goodput_7d
        expr: |-
          sum_over_time(hang:fleet:useful_gpus[7d]) / sum_over_time(hang:fleet:gpus[7d])

      # Each sample stands for a minute.
      - record: hang:run:lost_gpu_hours_7d
        expr: |-
          sum by (run, cause) (sum_over_time(hang:job:lost_gpus[7d])) / 60

      # Of all jobs.
      - record: hang:fleet:lost_gpu_hours_7d
        expr: |-
          sum by (cause) (hang:run:lost_gpu_hours_7d)
