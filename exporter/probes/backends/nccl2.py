"""The newer NCCL backend, `nccl2`. Every call has a Work, and every Work a result future."""

from typing import Any

from exporter.probes import torch_api
from exporter.probes.backends.device import DeviceBackend


class Nccl2(DeviceBackend):
    """It records into a flight recorder of its own, whose dump touches no CUDA event."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.has_watchdog = not torch_api.nccl_setting("BLOCKING_WAIT")

    def flight_record(self) -> Any:
        return torch_api.flight_record(self._torch_backend.name())

    def timed_record(self) -> Any:
        return self.flight_record() if torch_api.nccl_setting("ENABLE_TIMING") else None
