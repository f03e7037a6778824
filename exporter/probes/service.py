"""The probes' one thread: it notices completions, gives stacks and keeps a watcher alive."""

import _thread
import contextlib
import threading
import time
from collections.abc import Callable

from exporter import board
from exporter.probes import frames
from exporter.probes.completion import FASTEST_POLL
from exporter.probes.sheet import Sheet

TICK = 0.25
STACKS_COUNTER = "hang_exporter.dump.in_process"


class Service:
    def __init__(self, sheet: Sheet, poll: Callable[[], float], tick: Callable[[], None]) -> None:
        self._sheet, self._poll, self._tick = sheet, poll, tick
        self._alarm = threading.Lock()  # far cheaper to signal than an Event
        self._alarm.acquire()
        self._dozing = False
        self._stopped = False

    def start(self) -> None:
        # Not a threading.Thread: some jobs join every thread that they find.
        _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._stopped = self._dozing = True
        self.wake()

    def wake(self) -> None:
        if self._dozing:
            self._dozing = False
            with contextlib.suppress(RuntimeError):
                self._alarm.release()

    def _run(self) -> None:
        next_tick = 0.0
        while not self._stopped:
            self._dozing = True  # before the poll, so that no call falls between the two
            delay = TICK
            try:
                delay = self._poll()
            except Exception as error:
                self._sheet.fault("the end of collectives", error)
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK
                self._beat()
            if delay <= 2.5 * FASTEST_POLL:
                self._dozing = False
            if self._alarm.acquire(timeout=max(min(delay, next_tick - now), FASTEST_POLL)):
                time.sleep(FASTEST_POLL)  # a call has only just been issued

    def _beat(self) -> None:
        sheet, cells = self._sheet, self._sheet.cells
        cells[board.BEAT] += 1
        if (wanted := cells[board.STACKS_WANTED]) != cells[board.STACKS_GIVEN]:
            with sheet.guard("stacks"), sheet.wait_counter(STACKS_COUNTER):
                threads = frames.all_threads(cells[board.TRAINING_THREAD])
                try:
                    sheet.board.write(board.STACKS, threads)
                except ValueError:  # too large
                    sheet.board.write(board.STACKS, threads[:1])
            cells[board.STACKS_GIVEN] = wanted
        self._tick()
