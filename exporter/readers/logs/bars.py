"""Trainers that draw progress bars."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter.readers.logs.lines import Line
from exporter.readers.logs.track import Epochs, Track, Trust

MAX_HELD = 100_000
# A line without one of these is of no use to a track here.
BAR_WORDS = ("%", "|", "━", "loss", "train_runtime", "Trainer.fit", "GPU available")

_TQDM = re.compile(r"[|%] (\d{1,15})/(\d{1,15}|\?) \[((?:\d{1,6}:)?\d\d:\d\d)", re.ASCII)
_RICH = re.compile(r"[━╸╺] +(\d{1,15})/(\d{1,15}|-+) +(\d{1,6}:\d\d:\d\d)", re.ASCII)
_METER = re.compile(r"\d{1,3}%[| ]|\||[━╸╺]")
_EPOCH = re.compile(r"\bEpoch (\d{1,9})(?:/(\d{1,9}|-2)$|:[ :]*$)", re.ASCII)
_LOSS = re.compile(r"""\{['"](loss|train_runtime)['"]: """)


class Bar(NamedTuple):
    """One drawing of a progress bar."""

    label: str  # tqdm's ends in a colon; anything else before its meter is a log's prefix
    done: int
    total: int | None
    seconds: int
    bare: bool  # nothing follows it on the line


def parse_bar(line: Line) -> Bar | None:
    text = line.text
    tqdm = _TQDM.search(text) if " [" in text else None
    match = tqdm or (_RICH.search(text) if "━" in text else None)
    if not match or not (line.whole or "]" in text[match.end() :]):
        return None
    meter = _METER.search(text, 0, match.end())
    label = text[: meter.start() if meter else 0].strip()
    seconds = sum(int(part) * 60**place for place, part in enumerate(match[3].split(":")[::-1]))
    return Bar(
        label if label.endswith(":") or not tqdm else "",
        int(match[1]),
        int(match[2]) if match[2].isdigit() else None,
        seconds,
        text.rstrip().endswith("]"),
    )


class LightningTrack(Track):
    """Steps from Lightning's bars, which begin again at each epoch."""

    def __init__(self, step_rank: int | None) -> None:
        super().__init__("Lightning", step_rank)
        self._epochs = Epochs()
        self._closed = False
        self._stopped = False  # said on stderr, so it may overtake the last drawings on stdout

    @property
    def finished(self) -> bool:
        return self._closed or self._stopped or super().finished

    def read(self, line: Line, bar: Bar | None) -> None:
        if bar and (epoch := _EPOCH.search(bar.label)):
            self._draw(line, bar, int(epoch[1]), int(epoch[2] or -1))
        elif bar and line.nested:
            self._closed = False  # the line feed only made room for the validation bar
        elif bar and bar.label.startswith(("Testing", "Predicting")):
            self.ended = True
        elif (bar and bar.label == "Training:") or "GPU available: " in line.text:
            self._stopped = False
        if "`Trainer.fit` stopped" in line.text:
            self._stopped = True

    def _draw(self, line: Line, bar: Bar, epoch: int, last_epoch: int) -> None:
        # Early stopping prints nothing, but the bar keeps its line until training ends.
        self._closed = line.closes and bar.bare and bar.done == bar.total
        if bar.done:  # between epochs it is drawn empty, still with the old epoch's label
            total = (last_epoch + 1) * bar.total if bar.total and last_epoch >= 0 else None
            before = self.step or 0
            step = self._epochs.step(epoch, bar.done, bar.total)
            if self.move(step, total, line) and step < before:
                self._stopped = False


@dataclass
class _Sweep:
    """One unlabelled bar, from its first drawing to its last."""

    total: int
    done: int = 0
    seconds: int = 0
    confirmed: bool = False
    held: list[int] = field(default_factory=list)  # its steps, should it prove to be the training
    line: Line = field(default_factory=lambda: Line(""))


class TransformersTrack(Track):
    """Its training bar has no label, and neither have its evaluation bars nor many others.

    An inner bar is never the training. Of the outer ones, the training is the one that a loss is
    logged under or an inner bar is drawn under; until then, the one that has run longest.
    """

    def __init__(self, step_rank: int | None) -> None:
        super().__init__("Transformers", step_rank)
        self._training: _Sweep | None = None
        self._other: _Sweep | None = None
        self._latest: _Sweep | None = None
        self._logs_loss = False

    @property
    def trust(self) -> Trust:
        if self.step is None or self._logs_loss:
            return super().trust
        return Trust.ENDED_BAR if self.finished else Trust.OPEN_BAR

    @property
    def finished(self) -> bool:
        training, other = self._training, self._other
        if training and other and other.done < other.total:
            may_be_training = not training.confirmed or other.total == training.total
            return super().finished and not may_be_training
        return super().finished

    def read(self, line: Line, bar: Bar | None) -> bool:
        """Returns whether the line logs a loss."""
        if bar and line.nested:
            if not (self._training and self._training.confirmed and super().finished):
                self._confirm()
        elif bar and (bar.label or not bar.total):
            self._latest = None
        elif bar and bar.total:
            self._draw(line, bar, bar.total)
        if "{" not in line.text or not (logged := _LOSS.search(line.text)):
            return False
        if self._is_late(line):
            self._latest = self._training
        self._logs_loss |= self._confirm()
        self.ended |= logged[1] == "train_runtime"  # also when it stops early
        return True

    def _is_late(self, line: Line) -> bool:
        """Losses go to stdout and bars to stderr, and a launcher copies the two apart."""
        training, latest = self._training, self._latest
        if not training or not self.at_total or self.ended:
            return False
        if training.confirmed or latest is None:
            return training.confirmed
        brief = latest.done == latest.total and latest.seconds < training.seconds
        return brief and bool(line.writer)

    def _draw(self, line: Line, bar: Bar, total: int) -> None:
        sweep = training = self._training = self._training or _Sweep(total)
        redrawn = bar.done >= training.done and bar.seconds >= training.seconds
        if total != training.total or (super().finished and not redrawn):
            other = self._other
            if not other or other.total != total or bar.done < other.done:
                other = self._other = _Sweep(total)
            sweep = other
        elif self._other and self._other.total == total and self._latest is self._other:
            sweep = self._other  # it has caught up with the ended one
        else:
            self._other = None
        self._latest = sweep
        if sweep is not training and bar.done > sweep.done:
            sweep.held[MAX_HELD:] = [bar.done]
        sweep.done, sweep.seconds, sweep.line = bar.done, bar.seconds, line
        if sweep is training:
            self._show(bar.done, sweep)
        elif not training.confirmed and self._outlasts(sweep, training):
            self._promote(sweep)

    def _outlasts(self, sweep: _Sweep, training: _Sweep) -> bool:
        # An evaluation may outlast the training so far, but it interrupts it.
        return sweep.seconds > training.seconds and (self.at_total or not training.done)

    def _show(self, done: int, sweep: _Sweep) -> None:
        if done:  # a resumed run is drawn at 0 first
            self.move(done, sweep.total, sweep.line)

    def _confirm(self) -> bool:
        if (sweep := self._latest) is None:
            return False
        if sweep is not self._training:
            self._promote(sweep)
        sweep.confirmed = True
        return True

    def _promote(self, sweep: _Sweep) -> None:
        if self._training and not self._training.confirmed and self.at_total:
            self.retract()
        self._training, self._other = sweep, None
        for done in sweep.held:
            self._show(done, sweep)
        sweep.held.clear()
