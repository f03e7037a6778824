"""The time and the pace of all the ranks that this watcher knows."""

import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

from exporter.model.codec import encode
from exporter.model.snapshots import Rank
from exporter.watcher.incidents.reporter import Reporter
from exporter.watcher.pace import comparison
from exporter.watcher.pace.ledger import Ledger
from exporter.watcher.pace.stragglers import Stragglers
from exporter.watcher.sources import procfs
from exporter.watcher.sources.py_spy import DumpError
from exporter.watcher.state.membership import Membership
from exporter.watcher.state.tracker import Tracker
from exporter.watcher.state.world import World

PROFILE_EVERY = 600.0  # at most, unless a user asks


class Paces:
    """Adds each rank's time, pace and straggling to its snapshot, and takes profiles."""

    def __init__(self, membership: Membership, reporter: Reporter, lock: threading.RLock) -> None:
        self._membership, self._reporter, self._lock = membership, reporter, lock
        self._ledgers: WeakKeyDictionary[Tracker, Ledger] = WeakKeyDictionary()
        self._stragglers: WeakKeyDictionary[World, Stragglers] = WeakKeyDictionary()
        self._profiling = threading.Lock()

    def update(self, world: World, now: float, is_hung: bool) -> None:
        with self._reporter.faults.guard("probes", f"time the steps of {world.key.run}"):
            # A node with a part of the job cannot tell a hang from a busy rank, up to this limit.
            if not world.whole and world.ranks:
                is_hung |= all(rank.stalled >= rank.busy_limit for rank in world.ranks)
            for tracker in world.live:
                ledger = self._settled(tracker)
                ledger.is_hung = is_hung
                ledger.save(tracker.reader.board)
            self._of(world).update(world, now)

    def fill(self, world: World, ranks: list[Rank]) -> list[Rank]:
        stragglers = self._of(world)
        found = stragglers.found
        for rank in ranks:
            totals = self._settled(world.trackers[rank.rank]).totals
            rank.time = {kind: round(seconds, 6) for kind, seconds in totals.items()}
            rank.pace = stragglers.paces.get(rank.rank)
            rank.straggler = found if found and found.rank == rank.rank else None
        return ranks

    def refresh(self) -> None:
        """For a user who asks now."""
        for world in self._membership.worlds.values():
            with self._reporter.faults.guard("probes", f"time the steps of {world.key.run}"):
                self._of(world).look(world)

    def answer(self, pids: list[int], seconds: int) -> Any:
        """To `hang-exporter profile`. Under Yama, only the watcher may read the ranks."""
        with self._lock:
            trackers = [self._membership.trackers.get(pid) for pid in pids[:2]]
        if not all(each and not each.gone for each in trackers):
            return {"error": "the rank has ended"}
        try:
            seconds = min(max(seconds, 1), comparison.LONGEST)
            return {"recordings": encode(self._record(list(filter(None, trackers)), seconds))}
        except DumpError as error:
            return {"error": str(error)}

    def _of(self, world: World) -> Stragglers:
        if world not in self._stragglers:
            self._stragglers[world] = Stragglers(self._reporter, self._record_if_due)
        return self._stragglers[world]

    def _settled(self, tracker: Tracker) -> Ledger:
        shared = tracker.reader.board
        if tracker not in self._ledgers:
            age = max(procfs.age(tracker.process), 0.0) if tracker.process.born >= 0 else 0.0
            self._ledgers[tracker] = Ledger.open(shared, age)
        if not tracker.gone and tracker.process.born >= 0:
            self._ledgers[tracker].settle(shared)
        return self._ledgers[tracker]

    def _record_if_due(self, trackers: list[Tracker], seconds: int) -> list[comparison.Recording]:
        with self._lock:
            now, ledgers = time.monotonic(), list(self._ledgers.values())
            if any(each.profiled_at and now - each.profiled_at < PROFILE_EVERY for each in ledgers):
                raise DumpError(
                    "one is taken at most every 10 minutes; see `hang-exporter profile`"
                )
            for each in ledgers:
                each.profiled_at = now
        return self._record(trackers, seconds)

    def _record(self, trackers: list[Tracker], seconds: int) -> list[comparison.Recording]:
        if not self._profiling.acquire(blocking=False):
            raise DumpError("another profile is being taken")
        try:
            return comparison.record(trackers, set(self._membership.trackers), seconds)
        finally:
            self._profiling.release()
