"""The processes that have handed us a board, sorted into worlds."""

import contextlib
import time
from collections import defaultdict

from exporter import board
from exporter.identity import DRIVER_WORLD
from exporter.watcher.sources import procfs
from exporter.watcher.sources.board_reader import Reader
from exporter.watcher.state.causes.machine import Machine
from exporter.watcher.state.limits import Limits
from exporter.watcher.state.tracker import Tracker
from exporter.watcher.state.world import World, WorldKey


class Membership:
    """Every process that this watcher knows, and the world that each belongs to."""

    def __init__(self) -> None:
        self.trackers: dict[int, Tracker] = {}  # by pid
        self.worlds: dict[WorldKey, World] = {}
        self.machine = Machine()
        self.launcher: procfs.Process | None = None  # if it may start the job again
        self._limits: dict[str, Limits] = defaultdict(Limits)  # by run: a restart forgets nothing
        self._steps: dict[tuple[str, int], tuple[int, int]] = {}  # last step, and step backs

    def admit(self, pid: int, descriptor: int, stderr: int | None, now: float) -> Tracker | None:
        """The board is mapped, so its descriptor stays the caller's."""
        known = self.trackers.get(pid)
        reader = Reader(descriptor)
        if known and _is_outdated(reader) > _is_outdated(known.reader):
            reader.board.close()  # a process's two boards are admitted in any order
            return None
        # A rank that ended before we were up still has counts to export.
        process = procfs.process(pid) or procfs.Process(pid, "", "X", 0, True, 0.0, -1, 0)
        if known:  # found by `adopt`, or installed anew
            known.close_descriptors()
            known.left = True
        self.trackers[pid] = tracker = Tracker(reader, process, stderr, now)
        if (since := reader.facts.before_torch_since) and not tracker.inherited:
            # It comes late on purpose, and that must not delay the verdict.
            late = min(max(time.monotonic() - since, 0.0), reader.settings.startup_limit / 2)
            tracker.progress_at = tracker.quiet_at = now - late
        if reader.facts.launcher:
            self.launcher = procfs.process(reader.facts.launcher) or self.launcher
        return tracker

    def adopt(self, key: str, now: float) -> None:
        """Find the ranks of an earlier watcher. One that is stopped cannot come to us."""
        for pid in procfs.own_pids():
            if not procfs.is_python(pid):
                continue
            for path, target in procfs.descriptors(pid):
                if board.FILE_NAME in target and pid not in self.trackers:
                    with contextlib.suppress(OSError, ValueError), open(path, "r+b") as file:
                        reader = Reader(file.fileno())
                        ours = reader.facts.key == key and reader.cells[board.PID] == pid
                        ours = ours and reader.cells[board.EXIT] != board.EXIT_UNINSTALLED
                        reader.board.close()
                        if ours:
                            self.admit(pid, file.fileno(), None, now)

    def arrange(self) -> None:
        """Put each process into its world. A candidate learns which that is from its siblings."""
        for tracker in list(self.trackers.values()):
            # What ends without having imported torch was most likely some tool.
            was_no_rank = tracker.gone and tracker.reader.facts.before_torch_since
            if tracker.left or was_no_rank or not tracker.reader.intact:
                self._drop(tracker)
        places: dict[WorldKey, dict[int, Tracker]] = defaultdict(dict)
        sizes: dict[WorldKey, int] = {}
        ordered = sorted(self.trackers.values(), key=_claim)
        for tracker in ordered:
            key, size, number = self._place(tracker, ordered)
            rival = places[key].get(number)
            if rival and rival.reader.facts.confirmed and tracker.reader.facts.before_torch_since:
                tracker.reader.cells[board.DISMISSED] = 1
            elif number < size and (rival is None or (rival.gone and not tracker.gone)):
                places[key][number], tracker.number, sizes[key] = tracker, number, size
        for key, size in sizes.items():
            if key not in self.worlds:
                # How long a Ray driver has waited says nothing about its trainers.
                limits = Limits() if key.world == DRIVER_WORLD else self._limits[key.run]
                self.worlds[key] = World(key, size, limits, self.machine)
            self.worlds[key].size = size
        for key, world in self.worlds.items():
            for number, tracker in places[key].items():
                # The board from before torch is replaced before the first step.
                if not tracker.reader.facts.before_torch_since and (key.run, number) in self._steps:
                    before = self._steps.pop((key.run, number))
                    tracker.step_before_restart, tracker.carried_step_backs = before
            world.trackers = places[key]
        placed = {tracker for world in self.worlds.values() for tracker in world.trackers.values()}
        for tracker in set(self.trackers.values()) - placed:
            tracker.reader.refresh()
            if tracker.disconnected or not procfs.is_alive(tracker.process):
                self._drop(tracker)

    def retire(self, world: World) -> None:
        del self.worlds[world.key]
        for number, tracker in world.trackers.items():
            if self.launcher and (cells := tracker.reader.cells)[board.STEPS]:
                backs = cells[board.STEP_BACKS] + tracker.carried_step_backs
                self._steps[world.key.run, number] = (cells[board.STEP], backs)
            self._drop(tracker)

    def _drop(self, tracker: Tracker) -> None:
        tracker.close_descriptors()
        if self.trackers.get(tracker.pid) is tracker:
            del self.trackers[tracker.pid]

    @staticmethod
    def _place(tracker: Tracker, ordered: list[Tracker]) -> tuple[WorldKey, int, int]:
        facts = source = tracker.reader.facts
        number = facts.rank
        if not facts.confirmed:
            siblings = (each.reader.facts for each in ordered if not each.gone)
            if facts.ray_role:  # such a job has several worlds, often of one size
                siblings = (each for each in siblings if each.world == facts.world)
            source = next((s for s in siblings if s.confirmed and s.world_size > 1), facts)
            if facts.spawn_index is not None and source.spawn_index is not None:
                number = facts.spawn_index + source.rank - source.spawn_index
            elif (facts.world_size, facts.attempt) != (source.world_size, source.attempt):
                source = facts
        return WorldKey(source.run, source.world, source.attempt), source.world_size, number


def _is_outdated(reader: Reader) -> tuple[bool, bool]:
    is_given_up = reader.cells[board.EXIT] == board.EXIT_UNINSTALLED
    return is_given_up, bool(reader.facts.before_torch_since)


def _claim(tracker: Tracker) -> tuple[bool, bool, bool, float]:
    """The strongest claim to a rank's number first. Sidecars start before their trainer."""
    facts = tracker.reader.facts
    since = facts.before_torch_since
    return not facts.confirmed, tracker.gone, bool(since), -since
