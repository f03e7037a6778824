"""The process that calls NVML: for each line of UUIDs, a line of readings, or else the reason."""

import json
import sys
from collections.abc import Callable

import pynvml


def reading(uuid: str) -> list[float | None]:
    try:
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:  # a slice of a GPU, or one that has fallen off the bus
        return [None] * 3
    return [
        _if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
        _if_supported(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
        _if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).memory / 100),
    ]


def _if_supported(ask: Callable[[], float]) -> float | None:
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
