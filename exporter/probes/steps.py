"""Counting training steps."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from exporter import board
from exporter.probes.sheet import Sheet


class Steps:
    """A step begins when an optimizer steps that has already done so in the step before."""

    def __init__(self, sheet: Sheet, on_step: Callable[[], None]) -> None:
        self._sheet, self._cells, self._on_step = sheet, sheet.cells, on_step
        self._round: dict[int, weakref.ref[Any]] = {}
        self._entered = False
        self._told = False  # the job numbers its steps itself

    def before_optimizer(self) -> None:
        self._entered = True

    def after_optimizer(self, optimizer: Any) -> None:
        if not self._entered:  # a wrapper, whose inner optimizer has been counted
            return
        self._entered = False
        self._sheet.progress()
        if self._told:
            return
        key = id(optimizer)
        known = self._round.get(key)
        if known or not self._round:
            self._round = {}
            self._count(self._cells[board.STEP] + 1)
        # An optimizer that is thrown away ends its round: another one takes its place.
        self._round[key] = known or weakref.ref(optimizer, lambda _: self._round.clear())

    def tell(self, number: int) -> None:
        cells = self._cells
        self._sheet.progress()
        first, self._told = not self._told, True
        if first and cells[board.STEPS]:  # the optimizer has counted this step
            cells[board.STEP] = number
        elif first or number != cells[board.STEP]:
            cells[board.STEP_BACKS] += number < cells[board.STEP]
            self._count(number)

    def _count(self, number: int) -> None:
        now, reals = time.monotonic(), self._sheet.reals
        if reals[board.LAST_STEP_AT]:
            self._sheet.observe(board.STEP_HISTOGRAM, now - reals[board.LAST_STEP_AT])
        reals[board.LAST_STEP_AT] = now
        self._cells[board.STEP] = number
        self._cells[board.STEPS] += 1
        self._cells[board.TRAINING_THREAD] = threading.get_ident()
        self._on_step()
