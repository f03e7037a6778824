"""Telling work from idleness.

All that the training thread and its known workers do counts. What any other thread, child or
socket does counts only if it has begun or risen since the last progress.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from exporter.watcher.sources.usage import OTHERS, Interval, Reading, Task, Used, total

CPU_SHARE = 0.05
RUNNABLE_SHARE = 0.6  # on an overloaded node, work may get less than that share of a core
_STARVED_SHARE = 2 * CPU_SHARE
BYTES_A_SECOND = 50_000
# A Python thread gets up to twice as much done once the training thread leaves it the GIL.
RISE = 2.2
_RISE_OF_A_CORE = 0.4  # is enough for a thread that has no room to double
_LASTS = 3  # readings, after which a new task is no longer one of those that come and go
_INTERVAL = 0.9
# A burst counts only if it lifts the mean over this long, or a monitor's would restart the clock.
_WINDOW = 5.0


class Usage(NamedTuple):
    """Running totals of what counts."""

    at: float
    cpu: float
    file_bytes: float
    socket_bytes: float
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
    """One rank's work during one stall. `usual` is a second's use of each task before it."""

    def __init__(self, usual: Mapping[Task, Used]) -> None:
        self._usual = dict(usual)
        self._window: deque[Interval] = deque()
        self._earlier = Interval(0.0, {})  # from the last work until the window
        self.reading: Reading | None = None
        self.work: Work | None = None  # None until there are two readings
        self.worker: Task | None = None  # that does most of it
        self.has_new_traffic = False  # however little, in the last interval

    def is_due(self, now: float) -> bool:
        wanted = _INTERVAL if self._window else _INTERVAL / 2
        return self.reading is None or now - self.reading.at >= wanted

    def add(self, reading: Reading, followed: Collection[Task], ignored: Collection[Task]) -> None:
        before, self.reading = self.reading, reading
        if before is None:
            return
        self._window.append(reading.since(before))
        while len(self._window) > 1 and sum(each.seconds for each in self._window) > _WINDOW:
            oldest = self._pooled([self._window.popleft()], {*followed, *ignored})
            self._earlier = self._pooled([self._earlier, oldest], ())
        if len(self._window) >= _LASTS:
            for task in self._window[-_LASTS].used.keys() & reading.tasks.keys():
                self._usual.setdefault(task, Used())
        counted = self._counted(followed, ignored)
        last = counted[-1].used
        self.has_new_traffic = any(
            last[task].socket_bytes for task in last if task.kind == "socket"
        )
        self.work = _judge(counted)
        if any(self.work):
            self._earlier = Interval(0.0, {})
            used, computing = last, self.work.computing
            self.worker = max(
                used, key=lambda task: used[task].cpu if computing else sum(used[task])
            )

    def has_woken(self, task: Task) -> bool:
        return bool(self._window and self._window[-1].used.get(task, Used()).runnable)

    def is_starved(self, task: Task) -> bool:
        """Whether it has wanted enough of a core to be at work, however little it got."""
        wanted = sum(each.used.get(task, Used()).runnable for each in self._window)
        seconds = sum(each.seconds for each in self._window)
        return self.has_woken(task) and wanted >= _STARVED_SHARE * seconds

    def is_working(self, task: Task) -> bool:
        own = [Interval(each.seconds, {task: each.used.get(task, Used())}) for each in self._window]
        return bool(own) and any(_judge(own))

    def _counted(self, followed: Collection[Task], ignored: Collection[Task]) -> list[Interval]:
        lately = self._pooled([self._earlier, *self._window], {*followed, *ignored})
        risen = {
            task: _risen(used, self._usual.get(task, Used()), lately.seconds)
            for task, used in lately.used.items()
        }

        def share(task: Task, used: Used) -> Used:
            if task in followed:
                return used
            kinds = risen[task if task in self._usual else OTHERS]
            return Used(*(amount * counts for amount, counts in zip(used, kinds, strict=True)))

        return [
            Interval(seconds, {t: share(t, u) for t, u in used.items() if t not in ignored})
            for seconds, used in self._window
        ]

    def _pooled(self, intervals: Collection[Interval], without: Collection[Task]) -> Interval:
        """Their sum, with the tasks that have no history as one."""
        parts = defaultdict(list)
        for interval in intervals:
            for task, used in interval.used.items():
                if task not in without:
                    parts[task if task in self._usual else OTHERS].append(used)
        seconds = sum(each.seconds for each in intervals)
        return Interval(seconds, {task: total(used) for task, used in parts.items()})


def _risen(used: Used, usual: Used, seconds: float) -> tuple[bool, ...]:
    """For each field of `Used`. Time in the queue for a core counts, as the node's load changes."""
    load = max(usual.cpu, usual.runnable)
    computes = max(used.cpu, used.runnable) >= seconds * min(RISE * load, load + _RISE_OF_A_CORE)
    return (
        computes,
        computes,
        used.file_bytes >= RISE * seconds * usual.file_bytes,
        used.socket_bytes >= RISE * seconds * usual.socket_bytes,
    )


def _judge(intervals: Iterable[Interval]) -> Work:
    samples = [Usage(0.0, 0.0, 0.0, 0.0)]
    for seconds, used in intervals:
        last, more = samples[-1], total(used.values())
        samples.append(Usage(
            last.at + seconds, last.cpu + more.cpu, last.file_bytes + more.file_bytes,
            last.socket_bytes + more.socket_bytes,
            last.runnable + max(each.runnable for each in used.values()),
        ))  # fmt: skip
    return judge(samples)
