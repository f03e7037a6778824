"""Reading torch's flight recorder: times on the GPU, and the whole record of a hung job."""

import contextlib
import time

from exporter import board
from exporter.probes import torch_api
from exporter.probes.backends.registry import Backends
from exporter.probes.call_log import CallLog
from exporter.probes.groups import Groups

INTERVAL = 30.0  # reading the recorder takes some 40 ms


class FlightRecorder:
    """Reads the recorder for the watcher, and for the histogram of device times."""

    def __init__(self, log: CallLog, groups: Groups, backends: Backends) -> None:
        self._log, self._groups, self._backends = log, groups, backends
        self._due = time.monotonic() + INTERVAL
        self._last_entry: dict[type, int] = {}

    def tick(self) -> None:
        with self._backends.inside_torch() as allowed:
            if allowed:
                self._answer()
                self._take_device_times()

    def _answer(self) -> None:
        """torch's control server gives only the unfinished entries, so the watcher asks us."""
        writer = self._log.writer
        if (wanted := writer.cells[board.FLIGHT_WANTED]) != writer.cells[board.FLIGHT_GIVEN]:
            records = (each.flight_record() for each in self._backends.one_of_each_kind())
            with contextlib.suppress(ValueError):  # too large
                writer.board.write(board.FLIGHT, next(filter(None, records), None))
            writer.cells[board.FLIGHT_GIVEN] = wanted

    def _take_device_times(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + INTERVAL
        for backend in self._backends.one_of_each_kind():
            last = self._last_entry.get(type(backend), -1)
            for entry in torch_api.timed_entries(backend.timed_record()):
                tap = self._groups.taps.get(entry.group_name)
                if entry.number > last and tap and tap.group.base:
                    cell = self._log.histogram(tap.group, len(board.OPS) + entry.op)
                    self._log.writer.observe(cell, entry.seconds)
                    self._last_entry[type(backend)] = entry.number
