"""A rank's threads during a stall: which one trains, where it is, and what works for it."""

import time
from collections.abc import Sequence

from exporter import board
from exporter.diagnosis.stacks import in_event_loop
from exporter.model.snapshots import Child, Rank, Stack, Thread
from exporter.watcher.sources.board_reader import Glance, Reader

_GLANCE_EVERY = 0.9
_POLLED_WITHIN = 2.0


class TrainingThread:
    """Stacks come from the rank's own thread, and now and then from py-spy."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._cells = reader, reader.cells
        self.forget()

    def forget(self) -> None:
        """The rank has moved on."""
        self.threads: list[Thread] = []
        self.children: tuple[Child, ...] = ()
        self.glance = Glance()
        self._asked_at, self._given = -_GLANCE_EVERY, self._cells[board.STACKS_WANTED]

    @property
    def ident(self) -> int:
        return self._cells[board.TRAINING_THREAD]

    @property
    def stack(self) -> Stack:
        return self._with_awaits(self._among(self.threads).stack)

    def is_in(self, cell: int) -> bool:
        """Whether it is inside, or polls, the kind of wait that the cell stands for."""
        return time.monotonic() - self._reader.board.reals[cell] < _POLLED_WITHIN

    def ask_for_stacks(self) -> int:
        self._cells[board.STACKS_WANTED] += 1
        return self._cells[board.STACKS_WANTED]

    def look(self, now: float) -> bool:
        """Whether `glance` is new. One costs next to nothing, so we keep it fresh."""
        given = self._cells[board.STACKS_GIVEN]
        glance = self._reader.glance() if given > self._given else None
        if glance:
            self._given, self.glance = given, glance
            self.threads = glance.threads or self.threads
        if now - self._asked_at >= _GLANCE_EVERY:
            self._asked_at = now
            self.ask_for_stacks()
        return glance is not None

    def take(self, threads: Sequence[Thread], children: Sequence[Child]) -> None:
        self.threads, self.children = list(threads) or self.threads, tuple(children)

    def fill(self, rank: Rank, threads: Sequence[Thread], children: Sequence[Child]) -> None:
        if threads:
            training = self._among(threads)
            rank.stack, rank.thread_name = self._with_awaits(training.stack), training.name
            rank.threads = tuple(thread for thread in threads if thread is not training)
        rank.children = tuple(sorted(children, key=lambda child: child.pid)) or rank.children

    def _among(self, threads: Sequence[Thread]) -> Thread:
        """The thread that made the last step or, if that has ended, the main one."""
        for is_it in (
            lambda thread: thread.ident == self.ident,
            lambda thread: thread.name == "MainThread",
        ):
            if found := next(filter(is_it, threads), None):
                return found
        return threads[0] if threads else Thread("")

    def _with_awaits(self, stack: Stack) -> Stack:
        return self.glance.awaits + stack if in_event_loop(stack) else stack
