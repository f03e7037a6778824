"""Which watchers report, how often, and which have fallen silent."""

from exporter.outputs.rules.parts import Group, Record

# Read from the heartbeat each time: a recorded time would be out by the engine's lag.
_UNHEARD = """time() - max by ($watcher) (last_over_time(pytorch_rank_heartbeat_seconds[6m]))
        - min_over_time(hang:watcher:clock_offset_seconds[6m])"""

_ENGINE = (
    Record("hang:engine:clock", "The time of this evaluation.", "vector(time())"),
    Record(
        "hang:engine:lag_seconds",
        "How late a rule sees what another has written. Absent on Prometheus, where it is 0.",
        "time() - hang:engine:clock > 0.5",
    ),
)

_HEARTBEATS = (
    Record(
        "hang:watcher:gap_seconds",
        """The time between a watcher's last two reports. The Collector repeats a report until the
        next, and then this is their mean distance.""",
        """
        max by ($watcher) (idelta(pytorch_rank_heartbeat_seconds[6m]) > 0 < 360)
        or max by ($watcher) (
          (pytorch_rank_heartbeat_seconds - min_over_time(pytorch_rank_heartbeat_seconds[6m]))
          / changes(pytorch_rank_heartbeat_seconds[6m]) > 0)
        """,
    ),
    Record(
        "hang:watcher:interval_seconds",
        "It reports early when it has news, so its usual interval is the longest recent gap.",
        "clamp_max(max_over_time(hang:watcher:gap_seconds[3m]), 120)",
    ),
    Record(
        "hang:watcher:clock_offset_seconds",
        "Our clock less the watcher's, plus the report's age. The least recent value has no age.",
        """
        min by ($watcher) (timestamp(pytorch_rank_heartbeat_seconds) - pytorch_rank_heartbeat_seconds)
        """,
    ),
    Record("hang:watcher:unheard_seconds", "The age of its last report.", f"\n        {_UNHEARD}"),
    Record(
        "hang:watcher:gone",
        """It has missed two reports, or its heartbeat has never moved. Pushed series outlive their
        sender, so the rules leave out those of these watchers.""",
        f"""
        {_UNHEARD}
        > 2 * hang:watcher:interval_seconds + $grace_seconds
        or max by ($watcher) (last_over_time(pytorch_rank_heartbeat_seconds[6m]))
           == min by ($watcher) (min_over_time(pytorch_rank_heartbeat_seconds[6m]))
        """,
    ),
    Record(
        "hang:watcher:live",
        "The others, with the age of their last report.",
        "hang:watcher:unheard_seconds <= 2 * hang:watcher:interval_seconds + $grace_seconds",
    ),
    Record(
        "hang:node:oldest_heartbeat",
        "A series that carries a heartbeat below this is a stale copy.",
        """
        min by ($node) (
          max by ($watcher) (pytorch_rank_heartbeat_seconds) - hang:watcher:interval_seconds)
        """,
    ),
)

_JOBS = (
    Record(
        "hang:job:skew_seconds",
        "How far apart in time two nodes' reports may be: an interval, or more if one is late.",
        """
        max by ($job) (
          (hang:watcher:live > hang:watcher:interval_seconds) + hang:watcher:interval_seconds
          or hang:watcher:interval_seconds and hang:watcher:live)
        and count by ($job) (hang:watcher:live) > 1
        """,
    ),
    Record(
        "hang:job:overlap_seconds",
        """Ranks that have each been quiet for this long were stuck at the same moment. Shorter
        waits may have been taken in turns. An engine that lags may also hide a series for its
        first 30 s, while it shows older ones.""",
        """
        clamp_min(
          max by ($job) (hang:job:skew_seconds or 0 * hang:watcher:clock_offset_seconds),
          scalar(max(30 - hang:engine:lag_seconds) or vector(0)))
        """,
    ),
    Record(
        "hang:job:missing_ranks",
        "Ranks that do not report, if any.",
        """
        max by ($job) (last_over_time(pytorch_world_size[6m]) $unless_gone)
        - sum by ($job) (hang:state:ranks) > 0
        """,
    ),
    Record(
        "hang:job:newest_watcher_seconds",
        "The time since the last of its watchers began. One unheard for longer has been replaced.",
        """
        min by ($job) (
          time() - min by ($watcher) (min_over_time(pytorch_rank_heartbeat_seconds[6m]))
          - min_over_time(hang:watcher:clock_offset_seconds[6m]))
        """,
    ),
    Record(
        "hang:job:restarting",
        """A watcher has just appeared. Until its heartbeat moves, the lingering series of the one
        that it replaces would pass for the job.""",
        """
        min by ($job) (hang:watcher:unheard_seconds and hang:watcher:gone)
        <= 2 * min by ($job) (hang:watcher:interval_seconds)
        """,
    ),
    Record(
        "hang:rank:silent",
        """Ranks whose watcher stopped while the job's others kept reporting, which rules out an
        outage of monitoring. The value is how long it will have been by its next report.""",
        """
        max by ($rank, host) (
          (hang:watcher:unheard_seconds + hang:watcher:interval_seconds
           and hang:watcher:unheard_seconds < on ($job) group_left () hang:job:newest_watcher_seconds
           and hang:watcher:unheard_seconds >= on ($job) group_left ()
             min by ($job) (hang:watcher:unheard_seconds)
             + 2 * max by ($job) (max_over_time(hang:watcher:gap_seconds[6m])))
          < on ($watcher) group_right () last_over_time(pytorch_rank_state[6m]))
        """,
        {"state": "silent", "since": "lately"},
    ),
    Record(
        "hang:rank:silent",
        """The rules look back 6 minutes. Beyond that, a rank stays silent, for longer than any
        limit, until the job is whole.""",
        """
        clamp_min(max by ($rank, host) (hang:rank:silent > 240), 365 * 86400)
        and on ($job) hang:watcher:live
        unless on ($job) (hang:state:ranks unless on ($job) hang:job:missing_ranks)
        """,
        {"state": "silent", "since": "long ago"},
    ),
    Record(
        "hang:rank:silent",
        "Ranks that are missing but were never heard. They may be at work, so no time counts.",
        """
        0 * hang:job:missing_ranks and hang:job:missing_ranks offset 1m
        unless on ($job) hang:rank:silent{rank!=""}
        """,
        {"state": "silent", "since": "unknown"},
    ),
    Record(
        "hang:job:hung",
        "The jobs that are paged for, with the time since their last progress.",
        """
        0 * group by ($job, cause, $scheduler) (hang:job:named_rank)
        + on ($job) group_left () last_over_time(hang:job:stalled_seconds[6m])
        """,
    ),
)

GROUP = Group(
    "hang-exporter-watchers",
    """Which watchers report. A job is (run, world). Each watcher's interval and clock are measured,
    so no setting depends on them, and no node's clock is compared with another's. These results
    change slowly: the next group may read them an interval late.""",
    (*_ENGINE, *_HEARTBEATS, *_JOBS),
)
