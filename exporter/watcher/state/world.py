"""The ranks of one world on this node: their snapshots, and what their pauses teach."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter.diagnosis.diagnose import Finding, diagnose
from exporter.diagnosis.waits import completed_by_a_peer
from exporter.model.snapshots import GONE, Rank
from exporter.settings import Settings
from exporter.watcher.state.causes.machine import Machine
from exporter.watcher.state.effort import Node
from exporter.watcher.state.limits import Limits
from exporter.watcher.state.standing import Standing
from exporter.watcher.state.tracker import Tracker, place

# torchrun gives ranks 30 s between SIGTERM and SIGKILL. What outlives that is a hang after all.
TEARDOWN_SECONDS = 40.0
_HISTORY_AFTER = 1.5  # seconds of quiet, before which no verdict is due


class WorldKey(NamedTuple):
    """What the ranks of one world have in common."""

    run: str
    world: str
    attempt: int


@dataclass
class _Pause:
    seconds: float = 0.0
    quiet: float = 0.0  # its longest stretch without work
    sites: list[str] = field(default_factory=list)
    worked: bool = False
    excused: bool = False  # it teaches nothing


class World:
    """Updates its ranks together, and diagnoses them once one has stopped progressing."""

    def __init__(self, key: WorldKey, size: int, limits: Limits, machine: Machine) -> None:
        self.key, self.size, self._limits, self._machine = key, size, limits, machine
        self.began_at = time.time()
        self.trackers: dict[int, Tracker] = {}
        self.standings: dict[Tracker, Standing] = {}  # in a Ray job
        self.ranks: list[Rank] = []  # of the last update; empty while all are running
        self.finding: Finding | None = None
        self._pause = _Pause()

    @property
    def settings(self) -> Settings:
        return self.trackers[min(self.trackers)].reader.settings

    @property
    def whole(self) -> bool:
        return len(self.trackers) >= self.size

    @property
    def live(self) -> list[Tracker]:
        return [tracker for tracker in self.trackers.values() if not tracker.gone]

    def update(self, now: float, node: Node) -> None:
        for tracker in self.trackers.values():
            if tracker.inherited:
                self._limits.remember(tracker.inherited.pauses)
                tracker.inherited = None
            tracker.update(now, node)
        self.ranks, self.finding = [], None
        if any(tracker.state != "running" for tracker in self.live):
            self.ranks = self.snapshots(now)
            if self._needs_history():
                self.ranks = self._with_history(now)
            self.finding = diagnose(self.ranks)
        self._learn()
        for tracker in self.live:
            tracker.hand_over(now, self._limits.pauses)

    def snapshots(self, now: float) -> list[Rank]:
        trackers = [tracker for _, tracker in sorted(self.trackers.items())]
        started = any(tracker.has_stepped for tracker in trackers)
        ending = any(
            now - tracker.quiet_at < TEARDOWN_SECONDS
            and (tracker.cancelled or (tracker.state == "dead" and tracker.reader.facts.supervised))
            for tracker in trackers
        )
        ranks = [tracker.snapshot(now) for tracker in trackers]
        for tracker, rank in zip(trackers, ranks, strict=True):
            rank.run, rank.world, rank.world_size = self.key.run, self.key.world, self.size
            rank.ending, reader = ending, tracker.reader
            self._machine.describe(rank)
            standing = self.standings.get(tracker) or Standing()
            standing.set_clocks(rank, now)
            started |= standing.job_has_stepped
            self._limits.apply(rank, reader.settings, started, reader.facts.phase_limit)
            # A rest counts towards both limits, so the one it has reached starts anew at its end.
            limit = rank.idle_limit if rank.quiet >= rank.idle_limit else rank.busy_limit
            # Before the first step, work of any length may be all that the job is for.
            is_due = started or (reader.facts.confirmed and rank.quiet >= rank.idle_limit)
            rank.can_stall = is_due and not tracker.resting and now - tracker.rested_at >= limit
            standing.set_blame(rank)
        self._count_background_waits(ranks)
        return ranks

    def _count_background_waits(self, ranks: list[Rank]) -> None:
        """If nothing else explains a stall, some ranks may be waiting for a thread of their own."""
        live = [rank for rank in ranks if rank.state not in GONE]
        if not self.whole or not all(r.can_stall and r.state in ("idle", "gil_held") for r in live):
            return
        if any(rank.in_store for rank in live):
            return
        waits = {rank.rank: self.trackers[rank.rank].background_waits() for rank in live}
        if all(waits.values()) or len(live) < len(ranks):  # only listeners, which prove nothing
            return
        for rank in live:
            if waits[rank.rank]:
                rank.state, rank.waits = "waiting", waits[rank.rank]
                place(rank)

    def _needs_history(self) -> bool:
        """Reading whole rings is costly, and tells more only if a member has gone past a wait."""
        positions = {
            (wait.group, wait.seq)
            for rank in self.ranks
            for wait in rank.waits
            if wait.is_collective and rank.quiet >= _HISTORY_AFTER
        }
        return any(
            group in rank.groups
            and rank.groups[group].position >= seq
            and not any(op.group == group and op.seq == seq for op in rank.pending)
            for group, seq in positions
            for rank in self.ranks
        )

    def _with_history(self, now: float) -> list[Rank]:
        histories = {number: tracker.history() for number, tracker in self.trackers.items()}
        for rank in self.ranks:
            rank.recent = histories[rank.rank]
        for tracker in self.live:
            if tracker.may_miss_completions(now):
                tracker.settle(lambda operation: completed_by_a_peer(operation, self.ranks), now)
        ranks = self.snapshots(now)
        for rank in ranks:
            rank.recent = histories[rank.rank]
        return ranks

    def _learn(self) -> None:
        live = [rank for rank in self.ranks if rank.state not in GONE]
        pause, seconds = self._pause, min((rank.stalled for rank in live), default=0.0)
        if seconds < pause.seconds:
            # Also when only its site's own limit has kept it from being reported again.
            was_hang = pause.quiet >= self._limits.anywhere(self.settings)
            if not pause.excused:
                length = pause.quiet if was_hang or pause.worked else pause.seconds
                self._limits.learn(length, pause.sites, was_hang)
            pause = self._pause = _Pause()
        if not live or any(rank.state == "running" for rank in live):
            return
        free = [rank for rank in live if not rank.waits]
        pause.seconds = seconds
        pause.worked |= any(self.trackers[rank.rank].worked for rank in live)
        pause.excused |= any(r.phase or r.state == "stopped" or not r.can_stall for r in live)
        pause.excused |= not free and not self.whole  # a rank on another node may be busy
        if (quiet := min(rank.quiet for rank in live)) >= pause.quiet:
            pause.quiet, pause.sites = quiet, [rank.site for rank in free or live]
