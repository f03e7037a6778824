"""What has gone wrong with this machine, and when. Only a change counts: old errors are none."""

import math
import os
import threading
import time
from collections.abc import Collection

from exporter.diagnosis import blame
from exporter.identity import host_name
from exporter.model.snapshots import Rank
from exporter.watcher import threads
from exporter.watcher.sources import hardware
from exporter.watcher.state.tracker import RUNNING_FOR, Tracker

_EVERY, _STALLED_EVERY = 10.0, 1.0
_READ_TAKES = 0.2  # unless a device has stopped answering
_SHORTLY_BEFORE = 20.0  # a job may still make a little progress after the fault


class Machine:
    """Reads the machine now and then, and often during a stall."""

    def __init__(self) -> None:
        self._name = os.environ.get("NODE_NAME") or host_name()  # a pod's host is the pod
        self._driver = hardware.driver_version()
        self._oom_kills = hardware.oom_kills()
        self._links: dict[str, hardware.Link] = {}
        self._disks: dict[str, bool] = {}
        self._seen_at: dict[tuple[str, str], float] = {}  # by GPU, or none, and fault
        self._read_at = -math.inf
        self._reading: threading.Thread | None = None

    def update(self, now: float, trackers: Collection[Tracker]) -> None:
        before, self._oom_kills = self._oom_kills, hardware.oom_kills()
        if self._oom_kills > before:
            self.note(blame.OOM_KILL)
            for tracker in trackers:
                tracker.ending.note_oom_kill()
        is_stalled = any(now - tracker.progress_at >= RUNNING_FOR for tracker in trackers)
        is_due = now - self._read_at >= (_STALLED_EVERY if is_stalled else _EVERY)
        if is_due and not (self._reading and self._reading.is_alive()):
            self._read_at, self._reading = now, threads.start(self._read)
            self._reading.join(_READ_TAKES)  # a hang may open in this tick

    def note(self, fault: str, gpu: str = "") -> None:
        self._seen_at[gpu, fault] = time.monotonic()

    def describe(self, rank: Rank) -> None:
        rank.machine, rank.versions["driver"] = self._name, self._driver
        if rank.state != "running":
            rank.host_fault = self._fault(rank.stalled, "")
            rank.gpu_fault = rank.gpu and self._fault(rank.stalled, rank.gpu)

    def _fault(self, stalled: float, gpu: str) -> str:
        """The first of that GPU, or else of the host, that may explain a stall of that length."""
        seen = [(at, fault) for (its, fault), at in self._seen_at.copy().items() if its == gpu]
        since = time.monotonic() - stalled - _SHORTLY_BEFORE
        return min((each for each in seen if each[0] >= since), default=(0.0, ""))[1]

    def _read(self) -> None:
        links, self._links = self._links, hardware.links()
        for name, link in self._links.items():
            before = links.get(name, link)
            if link.times_down > before.times_down or (before.is_up and not link.is_up):
                self.note(f"{blame.LINK_DOWN} {name}")
        disks, self._disks = self._disks, hardware.disks()
        for place, is_full in self._disks.items():
            if is_full and not disks.get(place, True):
                self.note(f"{blame.DISK_FULL} {place}")
