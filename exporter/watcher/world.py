"""The ranks of one world on this node: their snapshots, and what their pauses teach."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from exporter import board
from exporter.diagnosis.diagnose import Finding, diagnose
from exporter.diagnosis.model import Rank
from exporter.diagnosis.waits import completed_by_a_peer
from exporter.settings import Settings
from exporter.watcher.limits import Limits
from exporter.watcher.tracker import Tracker

# torchrun gives ranks 30 s between SIGTERM and SIGKILL. What outlives that is a hang after all.
TEARDOWN_SECONDS = 40.0
_HISTORY_AFTER = 1.5  # seconds of quiet, before which no verdict is due


class WorldKey(NamedTuple):
    run: str
    world: str
    attempt: int


class _Pause(NamedTuple):
    seconds: float
    sites: list[str]
    was_hang: bool


class World:
    def __init__(self, key: WorldKey, size: int, limits: Limits) -> None:
        self.key, self.size, self._limits = key, size, limits
        self.trackers: dict[int, Tracker] = {}
        self.ranks: list[Rank] = []  # of the last update; empty while all are running
        self.finding: Finding | None = None
        self._pause: _Pause | None = None
        self._spoiled = False  # the present pause teaches nothing

    @property
    def settings(self) -> Settings:
        return self.trackers[min(self.trackers)].reader.settings

    @property
    def whole(self) -> bool:
        return len(self.trackers) >= self.size

    @property
    def live(self) -> list[Tracker]:
        return [tracker for tracker in self.trackers.values() if not tracker.gone]

    def update(self, now: float, tcp_bytes: Callable[[], Mapping[int, int]]) -> None:
        pids = {tracker.pid for tracker in self.trackers.values()}
        for tracker in self.trackers.values():
            tracker.update(now, pids, tcp_bytes)
        self.ranks, self.finding = [], None
        if any(tracker.state != "running" for tracker in self.live):
            self.ranks = self.snapshots(now)
            if self._needs_history():
                self.ranks = self._with_history(now)
            self.finding = diagnose(self.ranks)
        self._learn()

    def snapshots(self, now: float) -> list[Rank]:
        trackers = [tracker for _, tracker in sorted(self.trackers.items())]
        started = any(tracker.reader.cells[board.STEPS] for tracker in trackers)
        ending = any(
            now - tracker.quiet_at < TEARDOWN_SECONDS
            and (tracker.cancelled or (tracker.state == "dead" and tracker.reader.facts.supervised))
            for tracker in trackers
        )
        ranks = [tracker.snapshot(now) for tracker in trackers]
        for tracker, rank in zip(trackers, ranks, strict=True):
            rank.run, rank.world, rank.world_size = self.key.run, self.key.world, self.size
            rank.ending, rank.can_stall = ending, started and not tracker.resting
            reader = tracker.reader
            self._limits.apply(rank, reader.settings, started, reader.facts.phase_limit)
        return ranks

    def _needs_history(self) -> bool:
        """Reading whole rings is costly, and tells more only if a member has gone past a wait."""
        positions = {
            (wait.group, wait.seq)
            for rank in self.ranks
            for wait in rank.waits
            if wait.seq > 0 and rank.quiet >= _HISTORY_AFTER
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
        live = [rank for rank in self.ranks if not self.trackers[rank.rank].gone]
        seconds = min((rank.stalled for rank in live), default=0.0)
        if self._pause and seconds < self._pause.seconds:
            if not self._spoiled:
                self._limits.learn(*self._pause)
            self._pause, self._spoiled = None, False
        if not live or any(rank.state == "running" for rank in live):
            return
        free = [rank for rank in live if not rank.waits]
        self._spoiled |= any(
            self.trackers[rank.rank].worked
            or rank.phase
            or rank.state == "stopped"
            or not rank.can_stall
            for rank in live
        )
        # If our ranks only wait, a rank on another node may be busy.
        self._spoiled |= not free and not self.whole
        # Also when only its site's own limit has kept it from being reported again.
        was_hang = seconds >= self._limits.anywhere(self.settings)
        self._pause = _Pause(seconds, [rank.site for rank in free or live], was_hang)
