"""Alerts that warn and never page."""

from exporter.outputs.rules.parts import Alert, Group, Record

_RANK_0_IS_LIVE = 'and on ($rank) hang:rank:quiet_seconds{rank="0"}'

_WAITING_ON_BUSY_RANK = Alert(
    "TrainingWaitingOnBusyRank",
    "The job has been held up for longer than the idle limit, but by real work.",
    """
    hang:job:stalled_seconds >= max by ($job) (pytorch_rank_idle_limit_seconds and on ($rank) (
      hang:rank:awaited or pytorch_rank_phase
      unless pytorch_rank_phase < on ($node) group_left () hang:node:oldest_heartbeat))
    <= max by ($job) (pytorch_rank_stalled_seconds $unless_gone)
    and on ($job) hang:rank:awaited{state="busy"}
    unless on ($job) (hang:job:named_rank or pytorch_rank_ending == 1 $unless_gone)
    """,
    {
        "summary": """
        {{- THIS_JOB -}}
        {{- range printf "topk(1, hang:rank:awaited{%s, state='busy'})" $job | query -}}
          Rank {{ .Labels.rank }} on {{ .Labels.host | AS_TEXT }} is busy
          {{- range printf "hang:rank:site{%s, rank=%q, site!=''}" $job .Labels.rank | query }} at {{ reReplaceAll "(?s).*/" "" .Labels.site | AS_TEXT }}{{ end -}}
        {{- end }} and has kept the others waiting for {{ printf "%.0f" $value | humanizeDuration }}.
        {{- range printf "min(pytorch_rank_timeout_left_seconds{%s} and on (attempt, instance, rank) hang:rank:waiting{%s})" $job $job | query }}
        Their collective times out in {{ printf "%.0f" .Value | humanizeDuration }}.
        {{- end -}}
        """
    },
)

_WAITING_ON_SERVICE = Alert(
    "TrainingWaitingOnService",
    "For longer than the idle limit, a rank has had no answer from something outside the job.",
    """
    hang:job:stalled_seconds >= min by ($job) (
      pytorch_rank_warn_limit_seconds <= on ($rank) max by ($rank) ($paused)
      and on ($rank) hang:rank:site{waits_for!=""})
    unless on ($job) (hang:job:named_rank or pytorch_rank_ending == 1 $unless_gone)
    """,
    {
        "summary": """
        {{- THIS_JOB -}}
        {{- range printf "topk(1, hang:rank:site{%s, waits_for!=''})" $job | query -}}
          Rank {{ .Labels.rank }} waits for {{ .Labels.waits_for | AS_TEXT }}
          {{- with .Labels.site }} at {{ reReplaceAll "(?s).*/" "" . | AS_TEXT }}{{ end -}}
        {{- end }}. No progress for {{ printf "%.0f" $value | humanizeDuration }}.
        """
    },
)

_SPEED = (
    Record(
        "hang:job:step",
        "Rank 0 stands for its world in the rules about steps.",
        f"""
        max by ($job) (pytorch_step{{rank="0"}} and pytorch_steps_total{{rank="0"}} > 0
          {_RANK_0_IS_LIVE})
        """,
    ),
    Record(
        "hang:job:steps_per_second",
        "Its speed, while it steps.",
        """
        max by ($job) (rate(pytorch_steps_total{rank="0"}[5m])
          and on ($rank) hang:rank:quiet_seconds{rank="0", state!~"dead|finished"}) > 0
        """,
    ),
    Record(
        "hang:job:usual_steps_per_second",
        "The median of the last three hours, less the slowdown itself, once there is half an hour.",
        """
        quantile_over_time(0.5, hang:job:steps_per_second[3h] offset 15m)
        and last_over_time(hang:job:steps_per_second[3h] offset 45m)
        and hang:job:steps_per_second
        """,
    ),
    Alert(
        "TrainingSlowedDown",
        "It must last longer than any single pause can depress a five-minute rate.",
        "hang:job:steps_per_second / hang:job:usual_steps_per_second < $slowdown_ratio",
        {"summary": "The job makes {{ $value | humanizePercentage }} of its usual steps a second."},
        lasting="15m",
    ),
)

_RESTARTS = (
    Record(
        "hang:run:step_backs",
        "The watcher counts step backs across torchrun's restarts, which may change `world`.",
        f"""
        max by (run) (pytorch_step_backs_total{{rank="0"}}
          {_RANK_0_IS_LIVE})
        """,
    ),
    Alert(
        "TrainingStepWentBack",
        """After a requeue there is a new watcher, and only the step number tells. In a log the
        number can also fall at a new progress bar, so there only the count is trusted.""",
        """
        max by (run) (hang:job:step) and on (run) (
          hang:run:step_backs > min_over_time(hang:run:step_backs[10m])
          or hang:job:step{world!="log"} < max_over_time(hang:job:step[10m]))
        """,
        {
            "summary": """
            The step number went back in the last 10 minutes. It is now {{ printf "%.0f" $value }}.
            """
        },
    ),
    Record(
        "hang:job:steps",
        "The steps that rank 0's process has made.",
        f"""
        max by ($job) (pytorch_steps_total{{rank="0"}}
          {_RANK_0_IS_LIVE})
        """,
    ),
    Alert(
        "TrainingRestartLoop",
        """A restart shows as a new attempt or, if the launcher itself was replaced, as a count of
        steps that starts again.""",
        """
        (count by (run) (count by (run, attempt) (last_over_time(pytorch_steps_total{rank="0"}[30m]))) - 1
           >= $restarts
         or max by (run) (resets(hang:job:steps[30m])) >= $restarts)
        and on (run) last_over_time(hang:job:steps[5m])
        """,
        {"summary": "The job restarted {{ $value }} times in 30 minutes."},
    ),
)

_DEGRADED = Alert(
    "HangExporterDegraded",
    "It must last longer than a watcher that has gone still counts as live.",
    "count by (run, component) (hang_exporter_failing == 1 and on ($node) hang:watcher:live)",
    {
        "summary": """
        The exporter's {{ $labels.component }} component is failing, so a hang may be reported
        late or with less detail.
        """
    },
    lasting="5m",
)

_STRAGGLERS = (
    Record(
        "hang:rank:collective_share",
        """Seconds in collectives a second, over all of a rank's groups: within one group, a
        straggler's partners in another group would look late too.""",
        """
        sum by ($job, rank) (
          rate(pytorch_collectives_seconds_total[5m]) and on ($node) hang:watcher:live)
        """,
    ),
    Record(
        "hang:job:collective_share",
        "That of the median rank, while the job steps.",
        "quantile by ($job) (0.5, hang:rank:collective_share) and hang:job:steps_per_second",
    ),
    Record(
        "hang:rank:waiting_share",
        "The share of its steps for which other ranks block it. On a GPU that is the GPU's time.",
        """
        max by ($job, rank, stage) (avg_over_time(pytorch_rank_waiting_ratio[2m])
          and pytorch_rank_waiting_ratio and on ($node) hang:watcher:live)
        """,
    ),
    Record(
        "hang:rank:straggling",
        "The rank that waits least. The value is the share of time that the median rank loses.",
        """
        topk by ($job) (1, max by ($job, rank) (
          # Among the ranks of its pipeline stage,
          (quantile by ($job, stage) (0.5, hang:rank:waiting_share)
           - on ($job, stage) group_right () bottomk by ($job, stage) (1, hang:rank:waiting_share))
          >= $straggler_cost
          # or step by step among those of its node, which also shows a delay that comes and goes,
          or on ($job) (pytorch_rank_straggling_ratio >= $straggler_cost and on ($node) hang:watcher:live)
          # or by latencies, in a thinned job.
          or on ($job) ((hang:job:collective_share unless on ($job) hang:rank:waiting_share)
            - on ($job) group_right () (
              bottomk by ($job) (1, hang:rank:collective_share)
              < on ($job) group_left () hang:job:collective_share * $straggler_ratio)
            >= $straggler_cost)))
        and on ($job) hang:job:steps_per_second
        """,
    ),
    Record(
        "hang:rank:straggling_reason",
        """What its node's watcher has found, or else a kind of time that takes so much more of it
        than of the job as to explain half the cost.""",
        """
        topk by ($job) (1,
          max by ($job, rank, pattern, kind, site) (pytorch_rank_straggling_ratio $unless_gone)
            and on ($job, rank) hang:rank:straggling
          or on ($job) (
            (sum by ($job, rank, kind) (rate(pytorch_time_seconds_total{kind!~"step|startup|hung"}[5m]))
             and on ($job, rank) hang:rank:straggling)
            - on ($job, kind) group_left () quantile by ($job, kind) (0.5, rate(pytorch_time_seconds_total{rank!=""}[5m]))
            > on ($job, rank) group_left () hang:rank:straggling / 2))
        """,
    ),
    Alert(
        "TrainingStraggler",
        "One checkpoint leaves the five-minute window before this fires.",
        "max by ($job) (hang:rank:straggling)",
        {
            "summary": """
            {{- THIS_JOB -}}
            {{- range printf "hang:rank:straggling{%s}" $job | query -}}
              Rank {{ .Labels.rank }}
              {{- range printf "hang:rank:quiet_seconds{%s, rank=%q}" $job .Labels.rank | query }} on {{ .Labels.host | AS_TEXT }}{{ end -}}
            {{- end }} keeps arriving last: the median rank spends {{ $value | humanizePercentage }} of its time waiting for it.
            {{- range printf "hang:rank:straggling_reason{%s}" $job | query -}}
              {{- if eq .Labels.pattern "moving" }} Other ranks take turns with it.{{ end }} The extra time is of the kind "{{ .Labels.kind | AS_TEXT }}"
              {{- with .Labels.site }}, at {{ reReplaceAll "(?s).*/" "" . | AS_TEXT }}{{ end }}.
            {{- end -}}
            """
        },
        lasting="10m",
    ),
)

_DUMPS = (
    Record(
        "hang:rank:dump_stuck",
        "A dump function that has been busy for much of the last 3 minutes, and still is.",
        """
        max by ($job, rank, counter) (
          increase(pytorch_wait_busy_seconds_total{counter=~"(?i).*dump.*"}[3m]) >= $dump_seconds
          and pytorch_wait_active{counter=~"(?i).*dump.*"} > 0
          and on ($node) hang:watcher:live)
        """,
    ),
    Alert(
        "TrainingDumpStuck",
        "One alert a function, whatever the number of ranks.",
        "count by ($job, counter) (hang:rank:dump_stuck)",
        {
            "summary": """
            {{ $labels.counter | AS_TEXT }} does not return on rank
            {{ range printf "topk(1, hang:rank:dump_stuck{run=%q, world=%q, counter=%q})" $labels.run $labels.world $labels.counter | query }}{{ .Labels.rank }}{{ end }}
            {{- if gt $value 1.0 }} (one of {{ printf "%.0f" $value }} such ranks){{ end }}.
            """
        },
    ),
)

GROUP = Group(
    "hang-exporter-warnings",
    "Alerts that warn and never page. They build on the live ranks of hang.rules.yml.",
    (_WAITING_ON_BUSY_RANK, _WAITING_ON_SERVICE, *_SPEED, *_RESTARTS, _DEGRADED),
)
SLOW_GROUP = Group(
    "hang-exporter-slow-warnings",
    "These read minutes of samples from every rank, so they run less often.",
    (*_STRAGGLERS, *_DUMPS),
    interval="30s",
)
