"""The process that calls NVML: for each line of UUIDs, a line of readings, or else the reason."""

import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
_RECOVERY_ACTION = 230  # a field that older bindings have no name for
_MOST_EVENTS = 64

_events: dict[str, Any] = {}  # by UUID; they collect from the first reading on


def reading(uuid: str) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("watts", "most_watts", "memory_share"))
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError as error:  # also for a slice of a GPU
        return found | {
            "xids": _xids(uuid),
            "is_lost": error.value == pynvml.NVML_ERROR_GPU_IS_LOST,
        }
    if uuid not in _events:
        _events[uuid] = _if_supported(lambda: _listen(gpu))
    return {
        "watts": _if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        "most_watts": _if_supported(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
        "memory_share": _if_supported(
            lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).memory / 100
        ),
        "xids": _xids(uuid),
        "has_failed_remap": bool(_if_supported(lambda: pynvml.nvmlDeviceGetRemappedRows(gpu)[3])),
        "needs_reset": bool(_if_supported(lambda: _recovery_action(gpu))),
    }


def _listen(gpu: Any) -> Any:
    events = pynvml.nvmlEventSetCreate()
    pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, events)
    return events


def _xids(uuid: str) -> list[int]:
    found: list[int] = []
    while _events.get(uuid) and len(found) < _MOST_EVENTS:
        if not (event := _if_supported(lambda: pynvml.nvmlEventSetWait(_events[uuid], 0))):
            break
        found.append(event.eventData)
    return found


def _recovery_action(gpu: Any) -> int:
    (field,) = pynvml.nvmlDeviceGetFieldValues(gpu, [_RECOVERY_ACTION])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else 0


def _if_supported(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except pynvml.NVMLError:
        return None


def main() -> None:
    try:
        pynvml.nvmlInit()
        for line in sys.stdin:
            print(json.dumps({uuid: reading(uuid) for uuid in json.loads(line)}), flush=True)
    except pynvml.NVMLError as error:
        print(json.dumps(str(error)), flush=True)


if __name__ == "__main__":
    main()
