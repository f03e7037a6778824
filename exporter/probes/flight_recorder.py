"""Reading torch's flight recorder: times on the GPU, and the whole record of a hung job."""

import contextlib
import os
import threading
import time

from exporter import board
from exporter.probes import torch_api
from exporter.probes.groups import Groups
from exporter.probes.recorder import Recorder

INTERVAL = 30.0  # reading the recorder takes some 40 ms


class FlightRecorder:
    def __init__(self, recorder: Recorder, groups: Groups) -> None:
        self._recorder, self._groups = recorder, groups
        timing = os.environ.get("TORCH_NCCL_ENABLE_TIMING", "0").lower()
        self._enabled = timing in ("1", "y", "yes", "t", "true")
        self._due = time.monotonic() + INTERVAL
        self._last_record: dict[bool, int] = {}
        self._reading = threading.Lock()
        self._has_captured = self._closed = False

    def before_capture(self) -> None:
        """Reading classic NCCL's entries queries CUDA events, which breaks a graph capture."""
        self._has_captured = True
        with self._reading:
            pass

    def close(self) -> None:
        self._closed = True
        if self._reading.acquire(timeout=0.2):
            self._reading.release()

    def answer(self) -> None:
        """torch's control server gives only the unfinished entries, so the watcher asks us."""
        writer = self._recorder.writer
        if (wanted := writer.cells[board.FLIGHT_WANTED]) != writer.cells[board.FLIGHT_GIVEN]:
            with self._reading, contextlib.suppress(ValueError):  # too large
                if not self._closed:
                    writer.board.write(board.FLIGHT, torch_api.flight_record())
            writer.cells[board.FLIGHT_GIVEN] = wanted

    def sample(self) -> None:
        if not self._enabled or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + INTERVAL
        queues = [tap.queue for tap in list(self._groups.taps.values()) if tap.queue]
        for classic in {queue.status_key is not None for queue in queues}:
            with self._reading:
                if not self._closed and not (classic and self._has_captured):
                    self._record(classic)

    def _record(self, classic: bool) -> None:
        last = self._last_record.get(classic, -1)
        for record, group_name, op, seconds in torch_api.device_durations(classic):
            if record > last and (tap := self._groups.taps.get(group_name)) and tap.group.base:
                cell = self._recorder.histogram(tap.group, len(board.OPS) + op)
                self._recorder.writer.observe(cell, seconds)
                self._last_record[classic] = max(record, self._last_record.get(classic, -1))
