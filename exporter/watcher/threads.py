"""The watcher's threads. Whatever can block gets one, so that nothing holds up the verdict."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from exporter.watcher import log

THREAD_NAME = "hang-exporter"
T = TypeVar("T")


def start(target: Callable[..., object], *args: Any) -> threading.Thread:
    def run() -> None:
        # The kernel's name for it tells our CPU time from the job's when we run inside a rank.
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write(THREAD_NAME)
        try:
            target(*args)
        except Exception:  # Python would print it, and inside a rank that is the job's output
            log.exception("a thread has ended")

    thread = threading.Thread(target=run, name=f"{THREAD_NAME}-watcher", daemon=True)
    thread.start()
    return thread


def within(seconds: float, read: Callable[[], T]) -> T | None:
    """For a file that may be on a server which does not answer."""
    found: list[T] = []
    start(lambda: found.append(read())).join(seconds)
    return found[0] if found else None


class TaskQueue:
    """Does tasks in order on one thread, and refuses new ones while too many wait."""

    def __init__(self, on_full: Callable[[], None] = lambda: None) -> None:
        self._tasks: queue.Queue[tuple[Callable[[], object], threading.Event]] = queue.Queue(64)
        self._on_full = on_full
        self._thread: threading.Thread | None = None

    def send(self, task: Callable[[], object]) -> threading.Event:
        """The event is set when the task is over, however it went."""
        self._thread = self._thread or start(self._run)
        done = threading.Event()
        try:
            self._tasks.put_nowait((task, done))
        except queue.Full:
            self._on_full()
            done.set()
        return done

    def drain(self, seconds: float) -> None:
        if self._thread:
            self.send(lambda: None).wait(seconds)

    def _run(self) -> None:
        while True:
            task, done = self._tasks.get()
            with contextlib.suppress(Exception):  # a task reports its own
                task()
            done.set()
