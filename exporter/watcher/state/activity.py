"""Telling work from idleness, by what a process and its descendants use."""

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from exporter.watcher.sources import procfs
from exporter.watcher.threads import THREAD_NAME

CPU_SHARE = 0.05
RUNNABLE_SHARE = 0.6  # on an overloaded node, work may get less than that share of a core
BYTES_A_SECOND = 50_000
_INTERVAL = 0.9
# A burst counts only if it lifts the mean over this long, or a monitor's would restart the clock.
_WINDOW = 5.0


class Usage(NamedTuple):
    """Running totals for a process and its descendants."""

    at: float
    cpu: float
    file_bytes: int
    socket_bytes: int
    runnable: float = 0.0


class Work(NamedTuple):
    """The kinds of work that are going on."""

    computing: bool = False
    on_files: bool = False
    on_sockets: bool = False


def judge(samples: Collection[Usage]) -> Work:
    """From two or more samples, oldest first."""
    *earlier, last = samples

    def is_real(total: str, rate: float) -> bool:
        return all(
            getattr(last, total) - getattr(since, total) >= rate * (last.at - since.at)
            for since in (earlier[0], earlier[-1])
        )

    computing = is_real("cpu", CPU_SHARE) or is_real("runnable", RUNNABLE_SHARE)
    return Work(
        computing, is_real("file_bytes", BYTES_A_SECOND), is_real("socket_bytes", BYTES_A_SECOND)
    )


class Activity:
    """Samples one rank's usage while it makes no progress."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._samples: deque[Usage] = deque()
        self._sockets: dict[int, int] | None = None
        self._socket_total = 0
        self._runnable: dict[int, float] = {}
        self._runnable_total = 0.0
        self.work: Work | None = None  # None until there are two samples

    def reset(self) -> None:
        self._samples.clear()
        self._sockets = self.work = None

    def sample(
        self, now: float, other_ranks: Collection[int], tcp_bytes: Callable[[], Mapping[int, int]]
    ) -> bool:
        """Whether `work` is new."""
        if len(self._samples) > 1 and now - self._samples[-1].at < _INTERVAL:
            return False
        if self._samples and now - self._samples[-1].at < _INTERVAL / 2:
            return False
        pids = [self._pid, *procfs.descendants(self._pid, other_ranks)]
        cpu = sum(each.cpu for each in filter(None, map(procfs.process, pids)))
        file_bytes = sum(map(procfs.moved_bytes, pids))
        if self._pid == os.getpid():  # we run on its threads, and our work is not the job's
            for thread in map(int, procfs.listing(f"/proc/{self._pid}/task")):
                if (ours := procfs.process(self._pid, thread)) and ours.name == THREAD_NAME:
                    cpu -= ours.cpu
                    file_bytes -= procfs.moved_bytes(self._pid, thread)
        self._count_sockets(pids, tcp_bytes())
        before, self._runnable = self._runnable, {p: procfs.runnable_seconds(p) for p in pids}
        self._runnable_total += max(t - before.get(pid, t) for pid, t in self._runnable.items())
        self._samples.append(Usage(now, cpu, file_bytes, self._socket_total, self._runnable_total))
        while len(self._samples) > 2 and now - self._samples[0].at > _WINDOW:
            self._samples.popleft()
        if len(self._samples) > 1:
            self.work = judge(self._samples)
        return len(self._samples) > 1

    def _count_sockets(self, pids: list[int], moved: Mapping[int, int]) -> None:
        """Socket by socket, because a plain total falls whenever one closes."""
        targets = (target for pid in pids for _, target in procfs.descriptors(pid))
        inodes = (int(target[8:-1]) for target in targets if target.startswith("socket:["))
        sockets = {inode: moved[inode] for inode in inodes if inode in moved}
        if (before := self._sockets) is not None:
            self._socket_total += sum(n - before.get(inode, 0) for inode, n in sockets.items())
        self._sockets = sockets
