"""Counting training steps."""

import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from exporter.board import (
    LAST_STEP_AT,
    PROGRESS,
    STEP,
    STEP_BACKS,
    STEP_HISTOGRAM,
    STEPS,
    TRAINING_THREAD,
)
from exporter.probes.board_writer import BoardWriter


class Steps:
    """A step begins when an optimizer steps that has already done so in the step before."""

    def __init__(self, writer: BoardWriter, on_step: Callable[[], None]) -> None:
        self._writer, self._cells, self._on_step = writer, writer.cells, on_step
        self._round: dict[int, weakref.ref[Any]] = {}
        self._entered = False
        self._told = False  # the job numbers its steps itself

    def before_optimizer(self) -> None:
        self._entered = True

    def after_optimizer(self, optimizer: Any) -> None:
        if not self._entered:  # a wrapper, whose inner optimizer has been counted
            return
        self._entered = False
        self._cells[PROGRESS] += 1
        if self._told:
            return
        key = id(optimizer)
        known = self._round.get(key)
        if known or not self._round:
            self._round = {}
            self._count(self._cells[STEP] + 1)
        # An optimizer that is thrown away ends its round: another one takes its place.
        self._round[key] = known or weakref.ref(optimizer, lambda _: self._round.clear())

    def tell(self, number: int) -> None:
        cells = self._cells
        self._writer.progress()
        first, self._told = not self._told, True
        if first and cells[STEPS]:  # the optimizer has counted this step
            cells[STEP] = number
        elif first or number != cells[STEP]:
            cells[STEP_BACKS] += number < cells[STEP]
            self._count(number)

    def _count(self, number: int) -> None:
        now, reals = monotonic(), self._writer.reals
        if reals[LAST_STEP_AT]:
            self._writer.observe(STEP_HISTOGRAM, now - reals[LAST_STEP_AT])
        reals[LAST_STEP_AT] = now
        self._cells[STEP] = number
        self._cells[STEPS] += 1
        self._cells[TRAINING_THREAD] = get_ident()
        self._on_step()
