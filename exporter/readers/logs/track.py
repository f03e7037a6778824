"""The steps that one kind of line gives. A log may hold several kinds; each has its own track."""

from enum import IntEnum
from typing import IO

from exporter.readers.logs.lines import Line
from exporter.readers.logs.options import LAST_RANK


class Trust(IntEnum):
    """How sure it is that a track shows the training."""

    NONE = 0
    ENDED_BAR = 1
    LOOSE_LINE = 2
    OPEN_BAR = 3
    SURE = 4


class Track:
    """The step that one kind of line has reached, and how it got there."""

    def __init__(self, name: str, step_rank: int | None) -> None:
        self.name = name
        self.step: int | None = None
        self.total: int | None = None
        self.ended = False  # the trainer has said so
        self.line = ""
        self.changes = 0
        self.stale = False  # it has not moved since the file was replaced
        self.record: IO[str] | None = None  # if set, gets one JSON line a change
        self._step_rank = step_rank
        self._owner: tuple[int, ...] = ()
        self._advanced = self._backs = 0

    @property
    def trust(self) -> Trust:
        return Trust.NONE if self.step is None else Trust.SURE

    @property
    def finished(self) -> bool:
        return self.ended or self.at_total

    @property
    def at_total(self) -> bool:
        return self.step is not None and self.total is not None and self.step >= self.total

    def move(self, step: int, total: int | None, line: Line) -> bool:
        """Returns whether the step changed."""
        if not self._admits(step, line.writer):
            return False
        previous, was_over = self.step, self.finished
        self.total, self.line = total or None, line.text
        if step == previous:
            return False
        self.step, self.ended, self.stale = step, False, False
        self.changes += 1
        if previous is None:
            self._advanced += min(step, 1)  # it may have resumed from anywhere
        elif step > previous:
            from_zero = self.changes == 2 and step == 2 * previous  # as in 100, 200
            self._advanced += step - previous + (previous - 1 if from_zero else 0)
        elif was_over:  # the next epoch or the next run
            self._advanced += min(step, 1)
        else:
            self._backs += 1
        if self.record is not None:
            self.record.write(f'{{"step": {step}, "total": {self.total or "null"}}}\n')
        return True

    def retract(self) -> None:
        """What was read so far was not the training after all."""
        self.step = self.total = None
        self.changes = self._advanced = self._backs = 0
        if self.record is not None:
            self.record.seek(0)
            self.record.truncate()

    def take_counts(self) -> tuple[int, int]:
        """Steps advanced and step backs since the last call."""
        counts, self._advanced, self._backs = (self._advanced, self._backs), 0, 0
        return counts

    def _admits(self, step: int, writer: tuple[int, ...]) -> bool:
        """Ranks' lines arrive out of order, so only the rank that led may take the step back."""
        if writer != self._owner and self.step is not None:
            if self._step_rank == LAST_RANK and writer > self._owner:
                self.retract()
            elif step <= self.step or self._step_rank == LAST_RANK:
                return False
        self._owner = writer
        return True


class Epochs:
    """Turns a count that restarts every epoch into one that runs on."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._before = self._length = 0

    def step(self, epoch: int, count: int, length: int | None) -> int:
        if self._epoch is None:
            self._before = epoch * (length or 0)
        elif epoch != self._epoch:
            size = self._length if epoch > self._epoch else length or self._length
            self._before = max(0, self._before + (epoch - self._epoch) * size)
            self._length = 0
        self._epoch, self._length = epoch, length or max(self._length, count)
        return self._before + count
