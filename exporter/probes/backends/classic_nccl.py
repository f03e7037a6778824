"""Classic NCCL, `ProcessGroupNCCL`. From torch 2.8 on, a synchronous call has no Work.

Such a call's end shows in the flight recorder's status, which the watchdog keeps. The status has
one number for whatever ended last, though sends and recvs are counted apart from collectives. So
once a group has sent or received, or if the recorder is off, we ask the device instead.
"""

import math
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.backends.device import DeviceBackend
from exporter.probes.call_log import Call


class ClassicNccl(DeviceBackend):
    """With timing on, it also tells whether the GPU has started a collective."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.has_watchdog = not torch_api.nccl_setting("BLOCKING_WAIT")
        self.direct = self._torch_backend
        self._sequence_number = torch_api.sequence_reader(self._torch_backend)
        self._has_status: bool | None = None  # it appears with the first call
        self._has_transfers = False
        self._completed = 0.0

    def timed_record(self) -> Any:
        # Without a watchdog, the entries point to events that are long gone.
        is_safe = self.has_watchdog and not self._gpu.captures
        is_timed = torch_api.nccl_setting("ENABLE_TIMING")
        return torch_api.classic_flight_record() if is_safe and is_timed else None

    def _leave_to_watchdog(self, call: Call, work: Any) -> bool:
        if call.op <= board.RECV:
            self._has_transfers = True
        elif not self._has_transfers:
            if self._has_status is None:
                self._has_status = torch_api.classic_status(self._torch_backend) is not None
            if self._has_status:
                call.backend_seq = self._sequence_number()
                if work is None:
                    return call.op != board.BARRIER
        return super()._leave_to_watchdog(call, work)

    def _read_status(self) -> None:
        calls = [call for call in list(self._collectives) if call.backend_seq]
        if not calls or (status := torch_api.classic_status(self._torch_backend)) is None:
            return
        self._completed = max(self._completed, status.completed)
        for call in calls if status.started > 0 else ():  # without timing, it stays at -1
            state = board.STARTED if status.started >= call.backend_seq else board.NOT_STARTED
            self._cells[call.record] = board.QUEUED if self._has_transfers else state

    def _is_noticed(self, call: Call) -> bool:
        if call.result is None:
            return 0 < call.backend_seq <= self._completed
        return super()._is_noticed(call)

    def _end(self, call: Call, now: float) -> None:
        if call.op <= board.RECV:  # it was queued behind every call that relies on the status
            self._completed = math.inf
        super()._end(call, now)
