# From facts about each rank to one page. The rules are one group because each reads what those
# above it wrote in the same evaluation. A rule that reads itself, or one below it, gets the
# previous evaluation's result: that is how the group remembers.
#
# A job is (run, world). Pushed series outlive their sender, so a gauge counts only when it is
# joined to a live rank. `attempt` and `instance` tell a rank's old series from its new ones;
# they are never compared between nodes, and either may be absent.
#
# Each selector that matches every rank costs about 0.1 s at 16,384 ranks, so there are few.
groups:
  - name: hang-exporter
    rules:
      # ---- Which watchers are alive. Only changes of the heartbeat count, never its value
      # against our clock, and each watcher's interval is measured, so no setting depends on it.
      - record: hang:watcher:heartbeat
        expr: >
          max by (run, world, attempt, instance, host, slurm_job_id, k8s_namespace, k8s_job)
            (pytorch_rank_heartbeat_seconds)
      - record: hang:watcher:heard_at
        expr: >
          (hang:watcher:heartbeat != hang:watcher:last_heartbeat) * 0 + time()
          or hang:watcher:heard_at > time() - 600
      - record: hang:watcher:interval_seconds
        expr: >
          clamp_max(abs(hang:watcher:heartbeat - hang:watcher:last_heartbeat) > 0, 120)
          or (hang:watcher:interval_seconds and hang:watcher:heard_at)
      - record: hang:watcher:last_heartbeat
        expr: last_over_time(hang:watcher:heartbeat[10m])
      # Seconds since each live watcher was heard. It pushes early when it has news, so its
      # usual interval is the longest recent one.
      - record: hang:watcher:live
        expr: >
          time() - hang:watcher:heard_at
          <= 2 * max_over_time(hang:watcher:interval_seconds[3m])
             + scalar(hang:threshold:grace_seconds)
      # A series that carries a heartbeat below this is a stale copy.
      - record: hang:watcher:oldest_heartbeat
        expr: >
          max by (run, world, attempt, instance, host)
            (hang:watcher:heartbeat - hang:watcher:interval_seconds and hang:watcher:live)
      # Two nodes' reports may be this far apart in time. Ranks that have each been quiet for
      # longer were stuck at the same moment; shorter waits may have been taken in turns.
      - record: hang:job:skew_seconds
        expr: >
          max by (run, world) (hang:watcher:live + hang:watcher:interval_seconds)
          * (count by (run, world) (hang:watcher:live) > bool 1)

      # ---- The ranks.
      # Ranks that were live, and whose watcher no longer reports while others of the job do.
      - record: hang:rank:silent
        expr: >
          group by (run, world, attempt, instance, host, rank) (
            (hang:rank:quiet_seconds
             or on (run, world, rank) (hang:rank:silent unless on (run, world)
               (hang:state:ranks unless on (run, world) hang:job:missing_ranks)))
            unless on (run, world, attempt, instance, host) hang:watcher:oldest_heartbeat)
          and on (run, world) hang:watcher:live
      # One series a live rank, with its state and host. A duration is always below a heartbeat,
      # so `<` only copies the labels, and is cheaper than arithmetic.
      - record: hang:rank:quiet_seconds
        expr: >
          max by (run, world, attempt, instance, host, rank, state) (
            pytorch_rank_quiet_seconds
            < on (run, world, attempt, instance, rank) group_left (host, state)
            topk by (run, world, rank) (1,
              pytorch_rank_state
              >= on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat))
      - record: hang:state:ranks
        expr: count by (run, world, state) (hang:rank:quiet_seconds)
      - record: hang:job:ending
        expr: >
          max by (run, world)
            (pytorch_rank_ending == 1 and on (run, world, attempt, instance) hang:watcher:live)
      - record: hang:job:missing_ranks
        expr: >
          max by (run, world)
            (pytorch_world_size and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat)
          - sum by (run, world) (hang:state:ranks) > 0
      - record: hang:job:missing_since
        expr: >
          (hang:job:missing_since and hang:job:missing_ranks) or hang:job:missing_ranks * 0 + time()

      # ---- Who waits in what. The value is the rank's quiet time.
      - record: hang:rank:waiting
        expr: >
          hang:rank:quiet_seconds{state="waiting"}
          < on (run, world, attempt, instance, rank)
            group_left (group, seq, op, signature, size, peer, pair, partial, device)
          topk by (run, world, attempt, instance, rank) (1, pytorch_rank_pending)
      - record: hang:wait:ranks
        expr: count by (run, world, group, seq, op, signature, size) (hang:rank:waiting)
      - record: hang:job:longest_wait_seconds
        expr: max by (run, world) (hang:rank:waiting)
      # The ranks in each group's oldest collective on a device, and how many have finished it.
      - record: hang:rank:in_oldest
        expr: >
          (pytorch_rank_pending_position
           and on (run, world, attempt, instance, rank, group) hang:rank:waiting{device="1", seq!="0"})
          == on (run, world, group) group_left () min by (run, world, group) (pytorch_rank_pending_position
           and on (run, world, attempt, instance, rank, group) hang:rank:waiting{device="1", seq!="0"})
      - record: hang:group:finished_oldest
        expr: >
          count by (run, world, group) (
            pytorch_group_position
              >= on (run, world, group) group_left () min by (run, world, group) (hang:rank:in_oldest)
            and on (run, world, attempt, instance, rank) hang:rank:quiet_seconds{state!="running"})
      # They lag if they are at most half of the group, and all the rest have finished.
      - record: hang:rank:lagging
        expr: >
          hang:rank:waiting and on (run, world, rank) hang:rank:in_oldest
          and on (run, world, group, size) count_values by (run, world, group) ("size",
            (count by (run, world, group) (hang:rank:in_oldest) <= hang:group:finished_oldest)
            + hang:group:finished_oldest)
      # Ranks that wait for nobody while somebody waits for them: they are behind in a group or
      # have left it, are the peer of a send or recv, or may be what ends a wait with no one peer.
      - record: hang:rank:awaited
        expr: >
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

      # ---- The clocks. A phase on any rank protects the whole job.
      - record: hang:rank:in_phase
        expr: >
          max by (run, world, attempt, instance, rank) (pytorch_rank_phase
            >= on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat)
      # The culprits' limit or, with none, everyone's. In a large world one rank a node exports
      # the world's size, and here it speaks for that node's waiters.
      - record: hang:job:idle_limit_seconds
        expr: >
          max by (run, world) (pytorch_rank_idle_limit_seconds
            and on (run, world, attempt, instance, rank) (
              hang:rank:awaited{state!="waiting"}
              or on (run, world) (hang:rank:quiet_seconds{state=~"idle|busy|gil_held|stopped"}
                or (pytorch_world_size and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
                    unless on (run, world, rank) hang:rank:quiet_seconds{state=~"dead|finished"}))
              or hang:rank:in_phase))
      # The waiters' limit, which follows their group's timeout. A phase sets both limits.
      - record: hang:job:busy_limit_seconds
        expr: >
          max by (run, world) (
            label_replace(hang:job:idle_limit_seconds, "of", "phase", "", "")
              and on (run, world) hang:rank:in_phase
            or min by (run, world) (pytorch_rank_busy_limit_seconds
              and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
              unless on (run, world, rank) (
                (hang:rank:awaited or hang:rank:quiet_seconds{state=~"dead|finished"})
                unless on (run, world, rank) hang:rank:in_phase)))
      - record: hang:job:computing
        expr: >
          max by (run, world)
            (pytorch_rank_computing == 1 and on (run, world, attempt, instance) hang:watcher:live)
      - record: hang:rank:cannot_stall
        expr: >
          max by (run, world, attempt, instance, rank) (pytorch_rank_can_stall == 0
            and on (run, world, attempt, instance, rank)
            hang:rank:quiet_seconds{state=~"idle|busy|gil_held|stopped"})
      # A scrape can land between two rules. So this is read after all that excuses a pause, and
      # bounds the quiet time: else a pause that has just ended would meet the limits that follow it.
      - record: hang:job:stalled_seconds
        expr: >
          min by (run, world) (pytorch_rank_stalled_seconds
            and on (run, world, attempt, instance) hang:watcher:oldest_heartbeat
            unless on (run, world, rank) hang:rank:quiet_seconds{state=~"dead|finished"})
      - record: hang:job:quiet_seconds
        expr: >
          min by (run, world) (hang:rank:quiet_seconds{state!~"dead|finished"})
            <= hang:job:stalled_seconds
          or hang:job:stalled_seconds
      # Jobs with missing ranks, whose other nodes have been heard again since. When a whole job
      # vanishes, or monitoring comes back, the nodes also go and come one after another.
      - record: hang:job:partly_silent
        expr: >
          max by (run, world) (hang:watcher:heard_at) - hang:job:missing_since
          >= 2 * max by (run, world) (hang:watcher:interval_seconds and hang:watcher:live)
      - record: hang:job:overdue
        labels: {limit: busy}
        expr: >
          hang:job:stalled_seconds >= hang:job:busy_limit_seconds >= hang:job:skew_seconds
          unless (hang:job:missing_ranks unless hang:job:partly_silent)
      # A silent rank may have been at work until it was last heard. One never heard may still be.
      - record: hang:job:overdue
        labels: {limit: idle}
        expr: >
          hang:job:quiet_seconds >= hang:job:idle_limit_seconds >= hang:job:skew_seconds
          unless (hang:job:missing_ranks unless (
            hang:job:partly_silent
            and count by (run, world) (hang:rank:silent) >= hang:job:missing_ranks
            unless time() - max by (run, world)
              (hang:watcher:heard_at and on (run, world, attempt, instance, host) hang:rank:silent)
              < hang:job:idle_limit_seconds))
      - record: hang:job:proof_seconds
        expr: clamp_min(hang:job:skew_seconds, scalar(hang:threshold:proof_seconds))

      # ---- What the waits show. Each cause keeps the waits that it would blame.
      - record: hang:wait:mismatched
        expr: >
          hang:wait:ranks and on (run, world, group, seq)
          count by (run, world, group, seq) (hang:wait:ranks{seq!~"0|-1"}) > 1
      # Two ranks that wait for each other in send or recv. The value is how many of them send:
      # each rank adds 10, and a sender 1 more.
      - record: hang:pair:senders
        expr: >
          sum by (run, world, group, pair) (
            (hang:rank:waiting{op="send", pair!="", partial=""}
             unless on (run, world) hang:rank:awaited) * 0 + 11
            or (hang:rank:waiting{op="recv", pair!="", partial=""}
                unless on (run, world) hang:rank:awaited) * 0 + 10) - 20 >= 0
      - record: hang:pair:head_on
        expr: hang:pair:senders != 1
      # Every member is in the group, or a send has met its recv, or may have.
      - record: hang:group:all_inside
        expr: >
          group by (run, world, group) (
            count_values by (run, world, group)
              ("size", sum by (run, world, group) (hang:wait:ranks{seq!="-1"}))
              and on (run, world, group, size) hang:wait:ranks
            or hang:pair:senders == 1
            or hang:rank:waiting{seq="-1", partial="1"})
      - record: hang:job:all_waiting
        expr: >
          hang:job:quiet_seconds >= hang:job:proof_seconds
          unless on (run, world) (hang:state:ranks{state=~"running|idle|busy|gil_held"} or hang:job:missing_ranks)

      # ---- The suspects of each cause, once it is due.
      # The smallest side, as soon as the ranks yet to arrive cannot change which one that is.
      - record: hang:wait:suspect
        labels: {cause: mismatch}
        expr: >
          hang:wait:mismatched == on (run, world, group, seq) group_left ()
            min by (run, world, group, seq) (hang:wait:mismatched)
          and on (run, world, group, seq) (
            max by (run, world, group, seq) (hang:wait:mismatched)
            - min by (run, world, group, seq) (hang:wait:mismatched)
            + sum by (run, world, group, seq) (hang:wait:mismatched)
            > on (run, world) group_left ()
              sum by (run, world) (hang:state:ranks or hang:job:missing_ranks)
            or (hang:wait:mismatched and on (run, world) (hang:job:all_waiting or hang:job:overdue)))
      # The smallest sets of ranks that wait in the same thing. A send or recv is a set of one.
      - record: hang:wait:suspect
        labels: {cause: cycle}
        expr: >
          (
            (hang:wait:ranks{seq="-1"} and on (run, world, group) hang:pair:head_on)
            or on (run, world) (
              (hang:wait:ranks{seq="-1"} or hang:wait:ranks == 1)
              or on (run, world)
                hang:wait:ranks == on (run, world) group_left () min by (run, world) (hang:wait:ranks)
            ) unless on (run, world) (hang:group:all_inside or hang:state:ranks{state!="waiting"})
          )
          and on (run, world) (
            hang:job:overdue{limit="busy"}
            or ((hang:job:overdue
                 or (hang:job:all_waiting
                     unless on (run, world) (hang:rank:in_phase or hang:rank:waiting{partial="1"})))
                unless on (run, world) hang:job:computing))
          unless on (run, world) (hang:wait:mismatched or hang:rank:awaited or hang:job:missing_ranks)
      - record: hang:wait:suspect
        labels: {cause: transport}
        expr: >
          hang:wait:ranks and on (run, world, group) hang:group:all_inside
          and on (run, world) hang:job:overdue
          unless on (run, world)
            (hang:wait:mismatched or hang:rank:awaited or hang:job:missing_ranks or hang:pair:head_on)
      - record: hang:rank:in_suspect_wait
        expr: >
          hang:rank:waiting
          + on (run, world, group, seq, signature, size) group_left (cause) 0 * hang:wait:suspect
      # The first cause that has suspects wins: those of a wait, then `absent`, then `stalled`.
      - record: hang:rank:suspect
        expr: >
          (hang:rank:in_suspect_wait{cause="cycle"} and on (run, world, group, pair) hang:pair:head_on)
          or on (run, world) hang:rank:in_suspect_wait{cause!="transport"}
          or on (run, world) topk by (run, world, host) (1, hang:rank:in_suspect_wait{cause="transport"})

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
        expr: >
          topk by (run, world, rank) (1,
            pytorch_rank_site >= on (run, world, attempt, instance, rank) group_left ()
            max by (run, world, attempt, instance, rank) (
              (hang:rank:suspect or hang:rank:awaited{state="busy"} or hang:job:named_rank) * 0
              + on (run, world, attempt, instance, host) group_left () hang:watcher:oldest_heartbeat))

      # ---- The verdict. It stands until the job progresses, is torn down or is gone, so that a
      # lost scrape or a hang that unwinds is not a second page.
      - record: hang:job:still_hung
        expr: >
          hang:job:hung and on (run, world) hang:watcher:live
          unless on (run, world) (hang:job:ending
            or hang:job:stalled_seconds < on (run, world) group_left () max by (run, world) (hang:job:hung))
      # The value is the seconds since the job's last progress.
      - record: hang:job:hung
        expr: >
          hang:job:stalled_seconds + on (run, world) group_right () 0 * hang:job:still_hung
          or on (run, world) hang:job:still_hung
          or on (run, world) (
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
      # The ranks that the page names: the culprits or, for `transport`, one waiting rank a host.
      # The value is how many there are in all. `order` sorts as the rank's number does.
      - record: hang:job:named_rank
        expr: >
          0 * hang:rank:site + on (run, world, rank) group_right (site, function, trace_id)
            (hang:job:named_rank and on (run, world) hang:job:still_hung)
          or on (run, world, rank) (hang:job:named_rank and on (run, world) hang:job:still_hung)
          or on (run, world) (
            label_replace(label_replace(
              0 * topk by (run, world) (16, hang:rank:suspect)
              + on (run, world, rank) group_left (site, function, trace_id)
                0 * (hang:rank:site or on (run, world, rank) count by (run, world, rank) (hang:rank:suspect)),
              "order", "0000000$1", "rank", "(.*)"), "order", "$1", "order", ".*(.{7})")
            + on (run, world) group_left () count by (run, world) (hang:rank:suspect)
            and on (run, world) hang:job:hung)

      - alert: TrainingHung
        expr: >
          max by (run, world, slurm_job_id, k8s_namespace, k8s_job)
            (hang:job:hung and on (run, world) hang:job:named_rank)
        labels:
          severity: critical
        annotations:
          summary: >-
            {{- $job := printf "run=%q, world=%q" $labels.run $labels.world -}}
            {{- $named := printf "hang:job:named_rank{%s}" $job | query | sortByLabel "order" -}}
            {{- $first := first $named -}}
            {{- range $named }}{{ if and .Labels.site (not $first.Labels.site) }}{{ $first = . }}{{ end }}{{ end -}}
            {{- with $first.Labels -}}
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
            {{- end -}}
            . No progress for {{ printf "%.0f" $value | humanizeDuration }}.
          cause: >-
            {{ range printf "hang:job:hung{run=%q, world=%q}" $labels.run $labels.world | query }}{{ .Labels.cause }}{{ end }}
          culprits: >-
            {{- with printf "hang:job:named_rank{run=%q, world=%q, cause!='transport'}" $labels.run $labels.world | query | sortByLabel "order" -}}
              {{- range $i, $each := . }}{{ if $i }}, {{ end }}{{ or .Labels.rank "unknown" }}{{ end -}}
              {{- $all := first . | value | printf "%.0f" -}}
              {{- if ne $all (len . | print) }}, ... ({{ $all }} in all){{ end -}}
            {{- else -}}
              none
            {{- end -}}
          hosts: >-
            {{- range $i, $each := printf "count by (host) (hang:job:named_rank{run=%q, world=%q})" $labels.run $labels.world | query | sortByLabel "host" -}}
              {{- if $i }}, {{ end }}{{ or .Labels.host "unknown" }}
            {{- end -}}
          site: >-
            {{- with printf "hang:job:named_rank{run=%q, world=%q, site!=''}" $labels.run $labels.world | query -}}
              {{- sortByLabel "order" . | first | label "site" -}}
            {{- else -}}
              unknown
            {{- end -}}
          trace_id: >-
            {{- with printf "hang:job:named_rank{run=%q, world=%q, trace_id!=''}" $labels.run $labels.world | query -}}
              {{- sortByLabel "order" . | first | label "trace_id" -}}
            {{- else -}}
              none
            {{- end -}}
          runbook_url: '{{ range query "hang:runbooks" }}{{ .Labels.base }}{{ end }}TrainingHung.md'
