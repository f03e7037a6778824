# Made from rules/ by `python -m deploy.generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: hang-exporter
  labels:
    app.kubernetes.io/name: hang-exporter
    release: kube-prometheus-stack
spec:
  groups:
  - name: hang-exporter
    interval: 5s
    rules:
    - record: hang:watcher:heartbeat
      expr: |
        max by (run, world, attempt, instance, host, slurm_job_id, k8s_namespace, k8s_job)
          (pytorch_rank_heartbeat_seconds)
    - record: hang:watcher:heard_at
      expr: |
        (hang:watcher:heartbeat != hang:watcher:last_heartbeat) * 0 + time() or hang:watcher:heard_at > time() - 600
    - record: hang:watcher:interval_seconds
      expr: |
        clamp_max(abs(hang:watcher:heartbeat - hang:watcher:last_heartbeat) > 0, 120) or (hang:watcher:interval_seconds and hang:watcher:heard_at)
    - record: hang:watcher:last_heartbeat
      expr: last_over_time(hang:watcher:heartbeat[10m])
    - record: hang:watcher:live
      expr: |
        time() - hang:watcher:heard_at <= 2 * max_over_time(hang:watcher:interval_seconds[3m])
           + scalar(hang:threshold:grace_seconds)
    - record: hang:watcher:oldest_heartbeat
      expr: |
        max by (run, world, attempt, instance, host)
          (hang:watcher:heartbeat - hang:watcher:interval_seconds and hang:watcher:live)
    - record: hang:job:skew_seconds
      expr: |
        max by (run, world) (hang:watcher:live + hang:watcher:interval_seconds) * (count by (run, world) (hang:watcher:live) > bool 1)
    - record: hang:rank:silent
      expr: |
        group by (run, world, attempt, instance, host, rank) (
          (hang:rank:quiet_seconds
           or on (run, world, rank) (hang:rank:silent unless on (run, world)
             (hang:state:ranks unless on (run, world) hang:job:missing_ranks)))
          unless on (run, world, attempt, instance, host) hang:watcher:oldest_heartbeat)
        and on (run, world) hang:watcher:live
    - record: hang:rank:quiet_seconds
      expr: |
        max by (run, world, attempt, instance, host, rank, state) (
          pytorch_rank_quiet_seconds
          < on (run, world, attempt, instance, rank) group_left (host, state)
          topk by (run, world, rank) (1,
            pytorch_rank_state
            >= on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat))
    - record: hang:state:ranks
      expr: count by (run, world, state) (hang:rank:quiet_seconds)
    - record: hang:job:ending
      expr: |
        max by (run, world)
          (pytorch_rank_ending == 1 and on (run, world, attempt, instance) hang:watcher:live)
    - record: hang:job:missing_ranks
      expr: |
        max by (run, world)
          (pytorch_world_size and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat)
        - sum by (run, world) (hang:state:ranks) > 0
    - record: hang:job:missing_since
      expr: |
        (hang:job:missing_since and hang:job:missing_ranks) or hang:job:missing_ranks * 0 + time()
    - record: hang:rank:waiting
      expr: |
        hang:rank:quiet_seconds{state="waiting"} < on (run, world, attempt, instance, rank)
          group_left (group, seq, op, signature, size, peer, pair, partial, device)
        topk by (run, world, attempt, instance, rank) (1, pytorch_rank_pending)
    - record: hang:wait:ranks
      expr: count by (run, world, group, seq, op, signature, size) (hang:rank:waiting)
    - record: hang:job:longest_wait_seconds
      expr: max by (run, world) (hang:rank:waiting)
    - record: hang:rank:in_oldest
      expr: |
        (pytorch_rank_pending_position
         and on (run, world, attempt, instance, rank, group) hang:rank:waiting{device="1", seq!="0"})
        == on (run, world, group) group_left () min by (run, world, group) (pytorch_rank_pending_position
         and on (run, world, attempt, instance, rank, group) hang:rank:waiting{device="1", seq!="0"})
    - record: hang:group:finished_oldest
      expr: |
        count by (run, world, group) (
          pytorch_group_position
            >= on (run, world, group) group_left () min by (run, world, group) (hang:rank:in_oldest)
          and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{state!="running"})
    - record: hang:rank:lagging
      expr: |
        hang:rank:waiting and on (run, world, rank) hang:rank:in_oldest and on (run, world, group, size) count_values by (run, world, group) ("size",
          (count by (run, world, group) (hang:rank:in_oldest) <= hang:group:finished_oldest)
          + hang:group:finished_oldest)
    - record: hang:rank:awaited
      expr: |
        hang:rank:quiet_seconds{state!~"running|waiting"} and on (run, world, rank) (
          (pytorch_group_position and on (run, world, attempt, instance, rank)
             hang:rank:quiet_seconds{state!~"running|waiting"})
            < on (run, world, group) group_left ()
            (max by (run, world, group) (pytorch_rank_pending_position
               and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat)
             and on (run, world, group) hang:wait:ranks{seq!="-1"})
          or (hang:rank:quiet_seconds{state!~"running|waiting"}
              and on (run, world) hang:wait:ranks{group="default_pg", seq!="-1"}
              unless on (run, world, attempt, instance, rank) pytorch_group_position{group="default_pg"})
          or (label_replace(hang:rank:quiet_seconds{state!~"running|waiting"}, "peer", "$1", "rank", "(.*)")
              and on (run, world, peer) hang:rank:waiting{peer!=""})
          or (hang:rank:quiet_seconds{state=~"dead|stopped"}
              and on (run, world) hang:job:longest_wait_seconds)
          or (hang:rank:quiet_seconds{state!~"running|waiting"}
              and on (run, world) hang:wait:ranks{seq="0"})
          or (hang:rank:quiet_seconds{state=~"idle|busy|gil_held"}
              and on (run, world) hang:rank:waiting{seq="-1", partial="1"}))
        or (hang:rank:quiet_seconds and on (run, world, rank) hang:rank:lagging)
    - record: hang:rank:in_phase
      expr: |
        max by (run, world, attempt, instance, rank) (pytorch_rank_phase
          >= on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat)
    - record: hang:job:idle_limit_seconds
      expr: |
        max by (run, world) (pytorch_rank_idle_limit_seconds
          and on (run, world, attempt, instance, rank) (
            hang:rank:awaited{state!="waiting"}
            or on (run, world) (hang:rank:quiet_seconds{state=~"idle|busy|gil_held|stopped"}
              or (pytorch_world_size and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
                  unless on (run, world, rank) hang:rank:quiet_seconds{state=~"dead|finished"}))
            or hang:rank:in_phase))
    - record: hang:job:busy_limit_seconds
      expr: |
        max by (run, world) (
          label_replace(hang:job:idle_limit_seconds, "of", "phase", "", "")
            and on (run, world) hang:rank:in_phase
          or min by (run, world) (pytorch_rank_busy_limit_seconds
            and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
            unless on (run, world, rank) (
              (hang:rank:awaited or hang:rank:quiet_seconds{state=~"dead|finished"})
              unless on (run, world, rank) hang:rank:in_phase)))
    - record: hang:job:computing
      expr: |
        max by (run, world)
          (pytorch_rank_computing == 1 and on (run, world, attempt, instance) hang:watcher:live)
    - record: hang:rank:cannot_stall
      expr: |
        max by (run, world, attempt, instance, rank) (pytorch_rank_can_stall == 0
          and on (run, world, attempt, instance, rank)
          hang:rank:quiet_seconds{state=~"idle|busy|gil_held|stopped"})
    - record: hang:job:stalled_seconds
      expr: |
        min by (run, world) (pytorch_rank_stalled_seconds
          and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
          unless on (run, world, rank) hang:rank:quiet_seconds{state=~"dead|finished"})
    - record: hang:job:quiet_seconds
      expr: |
        min by (run, world) (hang:rank:quiet_seconds{state!~"dead|finished"})
          <= hang:job:stalled_seconds
        or hang:job:stalled_seconds
    - record: hang:job:partly_silent
      expr: |
        max by (run, world) (hang:watcher:heard_at) - hang:job:missing_since >= 2 * max by (run, world) (hang:watcher:interval_seconds and hang:watcher:live)
    - record: hang:job:overdue
      labels:
        limit: busy
      expr: |
        hang:job:stalled_seconds >= hang:job:busy_limit_seconds >= hang:job:skew_seconds unless (hang:job:missing_ranks unless hang:job:partly_silent)
    - record: hang:job:overdue
      labels:
        limit: idle
      expr: |
        hang:job:quiet_seconds >= hang:job:idle_limit_seconds >= hang:job:skew_seconds unless (hang:job:missing_ranks unless (
          hang:job:partly_silent
          and count by (run, world) (hang:rank:silent) >= hang:job:missing_ranks
          unless time() - max by (run, world)
            (hang:watcher:heard_at and on (run, world, attempt, instance, host) hang:rank:silent)
            < hang:job:idle_limit_seconds))
    - record: hang:job:proof_seconds
      expr: clamp_min(hang:job:skew_seconds, scalar(hang:threshold:proof_seconds))
    - record: hang:wait:mismatched
      expr: |
        hang:wait:ranks and on (run, world, group, seq) count by (run, world, group, seq) (hang:wait:ranks{seq!~"0|-1"}) > 1
    - record: hang:pair:senders
      expr: |
        sum by (run, world, group, pair) (
          (hang:rank:waiting{op="send", pair!="", partial=""}
           unless on (run, world) hang:rank:awaited) * 0 + 11
          or (hang:rank:waiting{op="recv", pair!="", partial=""}
              unless on (run, world) hang:rank:awaited) * 0 + 10) - 20 >= 0
    - record: hang:pair:head_on
      expr: hang:pair:senders != 1
    - record: hang:group:all_inside
      expr: |
        group by (run, world, group) (
          count_values by (run, world, group)
            ("size", sum by (run, world, group) (hang:wait:ranks{seq!="-1"}))
            and on (run, world, group, size) hang:wait:ranks
          or hang:pair:senders == 1
          or hang:rank:waiting{seq="-1", partial="1"})
    - record: hang:job:all_waiting
      expr: |
        hang:job:quiet_seconds >= hang:job:proof_seconds unless on (run, world) (hang:state:ranks{state=~"running|idle|busy|gil_held"} or hang:job:missing_ranks)
    - record: hang:wait:suspect
      labels:
        cause: mismatch
      expr: |
        hang:wait:mismatched == on (run, world, group, seq) group_left ()
          min by (run, world, group, seq) (hang:wait:mismatched)
        and on (run, world, group, seq) (
          max by (run, world, group, seq) (hang:wait:mismatched)
          - min by (run, world, group, seq) (hang:wait:mismatched)
          + sum by (run, world, group, seq) (hang:wait:mismatched)
          > on (run, world) group_left ()
            sum by (run, world) (hang:state:ranks or hang:job:missing_ranks)
          or (hang:wait:mismatched and on (run, world) (hang:job:all_waiting or hang:job:overdue)))
    - record: hang:wait:suspect
      labels:
        cause: cycle
      expr: |
        (
          (hang:wait:ranks{seq="-1"} and on (run, world, group) hang:pair:head_on)
          or on (run, world) (
            (hang:wait:ranks{seq="-1"} or hang:wait:ranks == 1)
            or on (run, world)
              hang:wait:ranks == on (run, world) group_left () min by (run, world) (hang:wait:ranks)
          ) unless on (run, world) (hang:group:all_inside or hang:state:ranks{state!="waiting"})
        ) and on (run, world) (
          hang:job:overdue{limit="busy"}
          or ((hang:job:overdue
               or (hang:job:all_waiting
                   unless on (run, world) (hang:rank:in_phase or hang:rank:waiting{partial="1"})))
              unless on (run, world) hang:job:computing))
        unless on (run, world) (hang:wait:mismatched or hang:rank:awaited or hang:job:missing_ranks)
    - record: hang:wait:suspect
      labels:
        cause: transport
      expr: |
        hang:wait:ranks and on (run, world, group) hang:group:all_inside and on (run, world) hang:job:overdue unless on (run, world)
          (hang:wait:mismatched or hang:rank:awaited or hang:job:missing_ranks or hang:pair:head_on)
    - record: hang:rank:in_suspect_wait
      expr: |
        hang:rank:waiting + on (run, world, group, seq, signature, size) group_left (cause) 0 * hang:wait:suspect
    - record: hang:rank:suspect
      expr: |
        (hang:rank:in_suspect_wait{cause="cycle"} and on (run, world, group, pair) hang:pair:head_on) or on (run, world) hang:rank:in_suspect_wait{cause!="transport"} or on (run, world) topk by (run, world, host) (1, hang:rank:in_suspect_wait{cause="transport"})
        or on (run, world) label_replace(
          (hang:rank:awaited{state=~"dead|stopped|finished"}
             >= on (run, world) group_left () hang:job:proof_seconds
           and on (run, world) hang:job:longest_wait_seconds >= hang:job:proof_seconds)
          or on (run, world) (
            (hang:rank:awaited
             or on (run, world) (
               label_replace(hang:rank:silent * 0 or on (run, world) hang:job:missing_ranks * 0,
                 "state", "silent", "", "")
               and on (run, world) hang:job:missing_ranks)
             or on (run, world) (hang:rank:quiet_seconds{state!~"running|waiting"}
               unless on (run, world) hang:pair:head_on))
            and on (run, world) hang:job:overdue
            and on (run, world) hang:job:longest_wait_seconds),
          "cause", "absent", "", "")

        or on (run, world) label_replace(
          hang:rank:quiet_seconds{state=~"idle|busy|gil_held|stopped"}
          and on (run, world) hang:job:overdue
          unless on (run, world) (hang:state:ranks{state=~"running|waiting"} or hang:rank:cannot_stall),
          "cause", "stalled", "", "")
    - record: hang:rank:site
      expr: |
        topk by (run, world, rank) (1,
          pytorch_rank_site >= on (run, world, attempt, instance, rank) group_left ()
          max by (run, world, attempt, instance, rank) (
            (hang:rank:suspect or hang:rank:awaited{state="busy"} or hang:job:named_rank) * 0
            + on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat))
    - record: hang:job:still_hung
      expr: |
        hang:job:hung and on (run, world) hang:watcher:live unless on (run, world) (hang:job:ending
          or hang:job:stalled_seconds < on (run, world) group_left () max by (run, world) (hang:job:hung))
    - record: hang:job:hung
      expr: |
        hang:job:stalled_seconds + on (run, world) group_right () 0 * hang:job:still_hung or on (run, world) hang:job:still_hung or on (run, world) (
          hang:job:stalled_seconds
          + on (run, world) group_left (cause) 0 * max by (run, world, cause) (hang:rank:suspect)
          + on (run, world) group_left (slurm_job_id, k8s_namespace, k8s_job)
            0 * topk by (run, world) (1, hang:watcher:live == 0)
          and on (run, world) hang:state:ranks{state!~"stopped|dead|finished"}
          unless on (run, world) (hang:job:ending
            or hang:rank:suspect{cause="mismatch"} < scalar(hang:threshold:proof_seconds)
            or (hang:job:stalled_seconds < scalar(hang:threshold:site_seconds)
                and on (run, world) hang:rank:suspect{state!~"dead|finished|silent"}
                unless on (run, world) hang:rank:site{site!=""})))
    - record: hang:job:named_rank
      expr: |
        0 * hang:rank:site + on (run, world, rank) group_right (site, function, trace_id)
          (hang:job:named_rank and on (run, world) hang:job:still_hung)
        or on (run, world, rank) (hang:job:named_rank and on (run, world) hang:job:still_hung) or on (run, world) (
          label_replace(label_replace(
            0 * topk by (run, world) (16, hang:rank:suspect)
            + on (run, world, rank) group_left (site, function, trace_id)
              0 * (hang:rank:site or on (run, world, rank) count by (run, world, rank) (hang:rank:suspect)),
            "order", "0000000$1", "rank", "(.*)"), "order", "$1", "order", ".*(.{7})")
          + on (run, world) group_left () count by (run, world) (hang:rank:suspect)
          and on (run, world) hang:job:hung)
    - alert: TrainingHung
      expr: |
        max by (run, world, slurm_job_id, k8s_namespace, k8s_job)
          (hang:job:hung and on (run, world) hang:job:named_rank)
      labels:
        severity: critical
      annotations:
        summary: |-
          {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}} {{- $named := printf "hang:job:named_rank{%s}" $job | query | sortByLabel "order" -}} {{- $first := first $named -}} {{- range $named }}{{ if and .Labels.site (not $first.Labels.site) }}{{ $first = . }}{{ end }}{{ end -}} {{- with $first.Labels -}}
            {{- if eq .cause "transport" -}}
              No culprit: every member of {{ .group }} is stuck inside {{ .op }}
            {{- else if not .rank -}}
              Ranks that have never reported are holding up the others
            {{- else -}}
              Rank {{ .rank }} on {{ .host }}
              {{- if eq .cause "mismatch" }} issued {{ .signature }} as #{{ .seq }} of {{ .group }}
              {{- else if eq .cause "cycle" }} is deadlocked in {{ .op }} of {{ .group }}
              {{- else if eq .state "gil_held" }} is blocked with the GIL held
              {{- else if eq .state "waiting" }} has not finished a collective that its peers have
              {{- else }} is {{ .state }}{{ end -}}
            {{- end -}}
            {{- with .site }} at {{ reReplaceAll ".*/" "" . }}{{ end -}}
            {{- with .function }} in {{ . }}(){{ end -}}
            {{- if and (gt $first.Value 1.0) (ne .cause "transport") }} (one of {{ printf "%.0f" $first.Value }} culprits){{ end -}}
            {{- $where := "" -}}
            {{- if eq .cause "mismatch" }}{{ $where = printf ", group=%q, seq=%q, signature!=%q" .group .seq .signature }}{{ end -}}
            {{- range printf "topk(1, hang:wait:ranks{%s%s})" $job $where | query -}}
              ; {{ printf "%.0f" .Value }} {{ if eq .Value 1.0 }}rank waits{{ else }}ranks wait{{ end }} in
              {{- if $where }} {{ .Labels.signature }}{{ else }} {{ .Labels.op }}{{ end -}}
              {{- if match "^[1-9]" .Labels.seq }} #{{ .Labels.seq }}{{ end }} of {{ .Labels.group }}
            {{- end -}}
          {{- end -}} . No progress for {{ printf "%.0f" $value | humanizeDuration }}.
        cause: '{{ range printf "hang:job:hung{run=%q, world=%q}" $labels.run $labels.world | query }}{{ .Labels.cause }}{{ end }}'
        culprits: |-
          {{- with printf "hang:job:named_rank{run=%q, world=%q, cause!='transport'}" $labels.run $labels.world | query | sortByLabel "order" -}}
            {{- range $i, $each := . }}{{ if $i }}, {{ end }}{{ or .Labels.rank "unknown" }}{{ end -}}
            {{- $all := first . | value | printf "%.0f" -}}
            {{- if ne $all (len . | print) }}, ... ({{ $all }} in all){{ end -}}
          {{- else -}}
            none
          {{- end -}}
        hosts: |-
          {{- range $i, $each := printf "count by (host) (hang:job:named_rank{run=%q, world=%q})" $labels.run $labels.world | query | sortByLabel "host" -}}
            {{- if $i }}, {{ end }}{{ or .Labels.host "unknown" }}
          {{- end -}}
        site: |-
          {{- with printf "hang:job:named_rank{run=%q, world=%q, site!=''}" $labels.run $labels.world | query -}}
            {{- sortByLabel "order" . | first | label "site" -}}
          {{- else -}}
            unknown
          {{- end -}}
        trace_id: |-
          {{- with printf "hang:job:named_rank{run=%q, world=%q, trace_id!=''}" $labels.run $labels.world | query -}}
            {{- sortByLabel "order" . | first | label "trace_id" -}}
          {{- else -}}
            none
          {{- end -}}
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingHung.md'
  - name: hang-exporter-thresholds
    interval: 5s
    rules:
    - record: hang:runbooks
      expr: vector(1)
      labels:
        base: rules/runbooks/
    - record: hang:threshold:proof_seconds
      expr: vector(3.5)
    - record: hang:threshold:site_seconds
      expr: vector(8)
    - record: hang:threshold:grace_seconds
      expr: vector(10)
    - record: hang:threshold:straggler_ratio
      expr: vector(0.5)
    - record: hang:threshold:straggler_cost
      expr: vector(0.1)
    - record: hang:threshold:slowdown_ratio
      expr: vector(0.7)
    - record: hang:threshold:restarts
      expr: vector(3)
    - record: hang:threshold:dump_seconds
      expr: vector(60)
  - name: hang-exporter-warnings
    interval: 5s
    rules:
    - alert: TrainingWaitingOnBusyRank
      expr: |
        hang:job:stalled_seconds >= hang:job:idle_limit_seconds and on (run, world) hang:rank:awaited{state="busy"} unless on (run, world) (hang:job:hung or hang:job:ending)
      labels:
        severity: warning
      annotations:
        summary: |-
          {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}} {{- range printf "topk(1, hang:rank:awaited{%s, state='busy'})" $job | query -}}
            Rank {{ .Labels.rank }} on {{ .Labels.host }} is busy
            {{- range printf "hang:rank:site{%s, rank=%q, site!=''}" $job .Labels.rank | query }} at {{ reReplaceAll ".*/" "" .Labels.site }}{{ end -}}
          {{- end }} and has kept the others waiting for {{ printf "%.0f" $value | humanizeDuration }}. {{- range printf "min(pytorch_rank_timeout_left_seconds{%s} and on (attempt, instance, rank) hang:rank:waiting{%s})" $job $job | query }} Their collective times out in {{ printf "%.0f" .Value | humanizeDuration }}. {{- end -}}
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingWaitingOnBusyRank.md'
    - record: hang:job:step
      expr: |
        max by (run, world) (pytorch_step{rank="0"}
          and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"}
          and pytorch_steps_total{rank="0"} > 0)
    - record: hang:job:steps_per_second
      expr: |
        max by (run, world) (rate(pytorch_steps_total{rank="0"}[5m])
          and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0", state!~"dead|finished"}) > 0
    - record: hang:job:usual_steps_per_second
      expr: |
        quantile_over_time(0.5, hang:job:steps_per_second[3h] offset 15m) and last_over_time(hang:job:steps_per_second[3h] offset 45m) and hang:job:steps_per_second
    - alert: TrainingSlowedDown
      expr: |
        hang:job:steps_per_second / hang:job:usual_steps_per_second < scalar(hang:threshold:slowdown_ratio)
      for: 15m
      labels:
        severity: warning
      annotations:
        summary: The job makes {{ $value | humanizePercentage }} of its usual steps a second.
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingSlowedDown.md'
    - record: hang:run:step_backs
      expr: |
        max by (run) (pytorch_step_backs_total{rank="0"}
          and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})
    - alert: TrainingStepWentBack
      expr: |
        max by (run) (hang:job:step) and on (run) (
          hang:run:step_backs > min_over_time(hang:run:step_backs[10m])
          or (hang:job:step{world!="log"} < max_over_time(hang:job:step[10m])))
      labels:
        severity: warning
      annotations:
        summary: The step number went back in the last 10 minutes. It is now {{ printf "%.0f" $value }}.
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingStepWentBack.md'
    - record: hang:job:steps
      expr: |
        max by (run, world) (pytorch_steps_total{rank="0"}
          and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{rank="0"})
    - alert: TrainingRestartLoop
      expr: |
        (
          count by (run) (count by (run, attempt) (last_over_time(pytorch_steps_total{rank="0"}[30m]))) - 1
            >= scalar(hang:threshold:restarts)
          or max by (run) (resets(hang:job:steps[30m])) >= scalar(hang:threshold:restarts)
        ) and on (run) last_over_time(hang:job:steps[5m])
      labels:
        severity: warning
      annotations:
        summary: The job restarted {{ $value }} times in 30 minutes.
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingRestartLoop.md'
    - alert: HangExporterDegraded
      expr: |
        count by (run, component)
          (hang_exporter_failing == 1 and on (run, world, attempt, instance) hang:watcher:live)
      for: 5m
      labels:
        severity: warning
      annotations:
        summary: The exporter's {{ $labels.component }} component is failing, so a hang may be reported late or with less detail.
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}HangExporterDegraded.md'
  - name: hang-exporter-slow-warnings
    interval: 30s
    rules:
    - record: hang:rank:collective_share
      expr: |
        sum by (run, world, rank) (rate(pytorch_collectives_seconds_total[5m])
          and on (run, world, attempt, instance) hang:watcher:live)
    - record: hang:job:collective_share
      expr: quantile by (run, world) (0.5, hang:rank:collective_share) and hang:job:steps_per_second
    - record: hang:rank:straggling
      expr: |
        topk by (run, world) (1,
          hang:job:collective_share - on (run, world) group_right () (
            hang:rank:collective_share < on (run, world) group_left ()
            hang:job:collective_share * scalar(hang:threshold:straggler_ratio)))
        >= scalar(hang:threshold:straggler_cost)
    - alert: TrainingStraggler
      expr: max by (run, world) (hang:rank:straggling)
      for: 10m
      labels:
        severity: warning
      annotations:
        summary: |-
          {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}} {{- range printf "hang:rank:straggling{%s}" $job | query -}}
            Rank {{ .Labels.rank }}
            {{- range printf "hang:rank:quiet_seconds{%s, rank=%q}" $job .Labels.rank | query }} on {{ .Labels.host }}{{ end -}}
          {{- end }} keeps arriving last: the median rank spends {{ $value | humanizePercentage }} of its time waiting for it.
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingStraggler.md'
    - record: hang:rank:dump_stuck
      expr: |
        max by (run, world, rank, counter) (
          increase(pytorch_wait_busy_seconds_total{counter=~"(?i).*dump.*"}[3m])
            >= scalar(hang:threshold:dump_seconds)
          and pytorch_wait_active{counter=~"(?i).*dump.*"} > 0
          and on (run, world, attempt, instance) hang:watcher:live)
    - alert: TrainingDumpStuck
      expr: count by (run, world, counter) (hang:rank:dump_stuck)
      labels:
        severity: warning
      annotations:
        summary: '{{ $labels.counter }} does not return on rank {{ range printf "topk(1, hang:rank:dump_stuck{run=%q, world=%q, counter=%q})" $labels.run $labels.world $labels.counter | query }}{{ .Labels.rank }}{{ end }} {{- if gt $value 1.0 }} (one of {{ printf "%.0f" $value }} such ranks){{ end }}.'
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingDumpStuck.md'
  - name: hang-exporter-xpu-timer
    interval: 5s
    rules:
    - record: hang:xpu_timer:rank
      expr: |
        label_replace(
          max by (job_name, rank, pod_name) (XPU_TIMER_COMMON_HANG{job_name!=""}),
          "run", "$1", "job_name", "(.*)")
        unless on (run) hang:watcher:live
    - alert: TrainingHung
      expr: count by (run) (hang:xpu_timer:rank) and min by (run) (hang:xpu_timer:rank) == 1
      for: 5m
      labels:
        severity: critical
        world: xpu_timer
      annotations:
        summary: xpu_timer has reported a hang on all {{ printf "%.0f" $value }} ranks for 5 minutes.
        cause: unknown
        culprits: unknown
        site: unknown
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingHung.md'
    - alert: TrainingPartlyHung
      expr: |
        count by (run) (hang:xpu_timer:rank == 0) and max by (run) (hang:xpu_timer:rank) == 1
      for: 5m
      labels:
        severity: warning
        world: xpu_timer
      annotations:
        summary: xpu_timer reports a hang on all but {{ printf "%.0f" $value }} of the ranks. Suspect those.
        suspects: |-
          {{- range $i, $each := printf "topk(16, hang:xpu_timer:rank{run=%q} == 0)" $labels.run | query | sortByLabel "rank" -}}
            {{- if $i }}, {{ end }}{{ .Labels.rank }}{{ with .Labels.pod_name }} ({{ . }}){{ end }}
          {{- end -}}
        runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingPartlyHung.md'
