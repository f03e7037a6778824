"""What each thread, child and socket of a rank has used."""

import operator
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from exporter import board
from exporter.watcher.sources import procfs
from exporter.watcher.sources.tcp import Connection
from exporter.watcher.threads import THREAD_NAME


class Task(NamedTuple):
    """A child stands for all of its descendants."""

    kind: Literal["thread", "child", "socket", "others"]
    number: int = 0  # the kernel's: a thread's or a child's id, or a socket's inode


OTHERS = Task("others")  # whatever came and went between two readings


class Used(NamedTuple):
    """Seconds and bytes."""

    cpu: float = 0.0
    runnable: float = 0.0  # on a core, or queueing for one
    file_bytes: float = 0.0
    socket_bytes: float = 0.0

    def minus(self, other: "Used") -> "Used":
        return Used(*(max(each, 0.0) for each in map(operator.sub, self, other)))


def total(parts: Iterable[Used]) -> Used:
    return Used(*map(sum, zip(*parts, strict=True)))


class Interval(NamedTuple):
    """What was used between two readings."""

    seconds: float
    used: dict[Task, Used]


@dataclass
class Reading:
    """Running totals at one moment."""

    at: float
    tasks: dict[Task, Used] = field(default_factory=dict)
    processes: Used = field(default_factory=Used)  # with the threads and children that have ended
    names: dict[Task, str] = field(default_factory=dict)
    ancestors: dict[int, Task] = field(default_factory=dict)  # of each descendant
    ours: set[Task] = field(default_factory=set)  # the exporter's own threads in the rank

    def since(self, earlier: "Reading") -> Interval:
        used = {
            task: now.minus(earlier.tasks.get(task, Used())) for task, now in self.tasks.items()
        }
        seen = total(each for task, each in used.items() if task.kind != "socket")
        used[OTHERS] = self.processes.minus(earlier.processes).minus(seen)
        return Interval(self.at - earlier.at, {t: u for t, u in used.items() if t not in self.ours})


def read(
    pid: int, now: float, other_ranks: Collection[int], cells: memoryview,
    connections: Mapping[int, Connection],
) -> Reading:  # fmt: skip
    reading = Reading(now)
    for thread in map(int, procfs.listing(f"/proc/{pid}/task")):
        if found := procfs.process(pid, thread):
            reading.names[task := Task("thread", thread)] = found.name
            reading.tasks[task] = _used(found, thread, 0) if found.cpu else Used()
            is_watchers = pid == os.getpid() and found.name == THREAD_NAME
            if is_watchers or thread == cells[board.SERVICE_TID]:
                reading.ours.add(task)
    closed = sum(cells[board.CLOSED_BYTES : board.CLOSED_BYTES + board.CLOSED_BYTES_CELLS])
    for process in filter(None, map(procfs.process, [pid, *procfs.descendants(pid, other_ranks)])):
        used = _used(process, None, closed if process.pid == pid else 0)
        reading.processes = total([reading.processes, used._replace(runnable=0.0)])
        if process.pid != pid:
            task = reading.ancestors.get(process.parent, Task("child", process.pid))
            reading.ancestors[process.pid] = task
            reading.names.setdefault(task, process.name)
            reading.tasks[task] = total([reading.tasks.get(task, Used()), used])
        for _, target in procfs.descriptors(process.pid):
            if link := connections.get(inode := procfs.socket_inode(target)):
                task = Task("socket", inode)
                reading.tasks[task] = Used(socket_bytes=link.sent + link.received)
                reading.names[task] = link.peer
    return reading


def _used(found: procfs.Process, thread: int | None, socket_bytes: int) -> Used:
    runnable = procfs.runnable_seconds(found.pid, thread)
    return Used(found.cpu, runnable, procfs.moved_bytes(found.pid, thread), socket_bytes)
