"""Whether a stalled rank's training thread, or something that it waits for, is at work."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from exporter import board
from exporter.diagnosis.stacks import in_backward, site_frame
from exporter.watcher.sources import procfs, syscalls, usage
from exporter.watcher.sources.board_reader import Reader
from exporter.watcher.sources.tcp import Connection
from exporter.watcher.sources.usage import Reading, Task
from exporter.watcher.state.activity import Activity, Work
from exporter.watcher.state.baseline import Baseline
from exporter.watcher.state.remote import RemoteWaits
from exporter.watcher.state.training_thread import TrainingThread

_AUTOGRAD_THREADS, _GLOO_THREAD = "pt_autograd", "gloo_tcp_loop"
_MOST_THREADS_ASKED = 256
_MOST_SITES = 256
_LEAST_PROOF, _SHARE_OF_WAIT = 3, 0.6  # of the samples in which one helper did the work


class Node(NamedTuple):
    """What one tick knows of all ranks here."""

    ranks: Collection[int]  # their processes
    connections: Callable[[], Mapping[int, Connection]]


class Effort:
    """Keeps a rank's baseline while it progresses, and samples its work while it does not."""

    def __init__(self, pid: int, reader: Reader, training: TrainingThread) -> None:
        self._pid, self._reader, self._training = pid, reader, training
        self._baseline = Baseline()
        self._proven: dict[str, Task] = {}  # by site: whose work has ended a wait there
        self._is_asked = self._was_asked = False
        self.restart()

    def restart(self) -> None:
        self._activity: Activity | None = None
        self._gloo_sockets: set[Task] = set()
        self._helped: Counter[tuple[str, Task]] = Counter()  # samples, by site and worker
        self._samples = 0
        self._own = Task("thread", self._pid)
        self._rpc_began = False
        self.remote = RemoteWaits()
        self.talks = False
        self.worker = ""

    @property
    def work(self) -> Work | None:
        """None until it is known."""
        return self._activity.work if self._activity else None

    @property
    def own_thread_works(self) -> bool:
        return self._activity is not None and self._activity.is_working(self._own)

    def on_progress(self, now: float, node: Node) -> None:
        if len(self._proven) < _MOST_SITES:
            for (site, task), samples in self._helped.items():
                if samples >= max(_LEAST_PROOF, _SHARE_OF_WAIT * self._samples):
                    self._proven[site] = task
        self.restart()
        if self._reader.cells[board.STEPS]:
            self._baseline.on_progress(now, lambda: self._read(now, node))

    @contextlib.contextmanager
    def working_for_us(self) -> Iterator[None]:
        """torch's threads answer a request of ours, so the readings around it are not compared."""
        self._is_asked = self._was_asked = True
        try:
            yield
        finally:
            self._is_asked = False

    def on_glance(self) -> None:
        self._rpc_began |= self._training.glance.rpc_is_new

    def sample(self, now: float, node: Node, *, on_host: bool, on_device: bool) -> bool:
        """Whether `work` is new. The flags say where the rank has calls pending."""
        activity = self._activity = self._activity or Activity(self._baseline.usual())
        if not activity.is_due(now):
            return False
        is_asked = self._is_asked
        reading, glance = self._read(now, node), self._training.glance
        if self._was_asked:
            activity.reading, self._was_asked = None, is_asked or self._is_asked
        own = Task("thread", self._reader.cells[board.TRAINING_TID])
        self._own = own if own in reading.tasks else Task("thread", self._pid)
        workers = self._workers(reading)
        site = frame.site if (frame := site_frame(self._training.stack)) else ""
        followed = {*workers, *filter(None, [self._proven.get(site)])}
        if on_host:
            followed |= self._find_gloo_sockets(reading)
        # NCCL's own threads spin for as long as a call is pending.
        native = {t for t in reading.tasks if t.kind == "thread" and t.number not in glance.names}
        activity.add(reading, followed, native - followed if on_device else ())
        # A loop that polls over one connection is hardly ever seen to wait on it.
        has_baseline = self._baseline.is_known and not on_host
        polls = has_baseline and activity.has_new_traffic and activity.has_woken(self._own)
        self._sample_remote(now, reading, workers, node, polls)
        worker = activity.worker if any(activity.work or ()) else None
        # The training thread may be in a poll loop, but a worker that it waits for has a task.
        if activity.work and not worker:
            worker = next(filter(activity.is_starved, workers - {self._own}), None)
            activity.work = Work(computing=bool(worker))
        # Before the first step there is no baseline, and so all work counts and none is proven.
        is_helper = worker and worker.kind in ("thread", "child") and not self.own_thread_works
        if worker and is_helper and site and self._reader.cells[board.STEPS]:
            self._helped[site, worker] += 1
        self._samples += 1
        self.worker = self._name(self._own if self.own_thread_works else worker, reading)
        return activity.work is not None

    def _read(self, now: float, node: Node) -> Reading:
        return usage.read(self._pid, now, node.ranks, self._reader.cells, node.connections())

    def _workers(self, reading: Reading) -> set[Task]:
        glance = self._training.glance
        workers = {self._own, *(Task("thread", number) for number in glance.worker_threads)}
        workers |= {reading.ancestors[pid] for pid in glance.children if pid in reading.ancestors}
        if in_backward(self._training.stack):
            workers |= {
                t for t, name in reading.names.items() if name.startswith(_AUTOGRAD_THREADS)
            }
        return workers

    def _find_gloo_sockets(self, reading: Reading) -> set[Task]:
        """A slow transfer moves no more than the job's collectives usually do."""
        for task, name in reading.names.items():
            if task.kind == "thread" and name == _GLOO_THREAD:
                sockets = syscalls.blocked_on(self._pid, task.number).sockets
                self._gloo_sockets.update(Task("socket", inode) for inode in sockets)
        return self._gloo_sockets

    def _sample_remote(
        self, now: float, reading: Reading, workers: set[Task], node: Node, polls: bool
    ) -> None:
        threads = [(self._pid, task.number) for task in workers if task.kind == "thread"]
        closed = self._reader.cells[board.closed_bytes_cell(self._own.number)] + sum(
            self._reader.cells[board.closed_bytes_cell(number)]
            for number in self._training.glance.worker_threads
        )
        for pid, ancestor in reading.ancestors.items():
            if ancestor in workers:
                threads += [(pid, int(each)) for each in procfs.listing(f"/proc/{pid}/task")]
        blocked = [syscalls.blocked_on(*each) for each in threads[:_MOST_THREADS_ASKED]]
        connections, in_store = node.connections(), self._training.is_in(board.IN_STORE_AT)
        own_store = self._reader.facts.world  # its port
        outside = {
            inode: link
            for inode, link in connections.items()
            if not (in_store and str(link.port) == own_store)
        }
        self.remote.sample(now, blocked, outside, closed)
        self.talks = ((self.remote.talks or polls) and not in_store) or self._rpc_began
        self._rpc_began = False
        if rpc := self._training.glance.rpc:
            self.remote.note(rpc, now)

    def _name(self, task: Task | None, reading: Reading) -> str:
        if task is None or task == self._own:
            return "its training thread"
        name = reading.names.get(task, "")
        return {
            "thread": f"its thread {self._training.glance.names.get(task.number) or name}",
            "child": f"its child process {name} ({task.number})",
            "socket": f"its connection to {name}",
        }.get(task.kind, "a short-lived thread, child or connection")
