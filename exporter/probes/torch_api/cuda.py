"""The little that we ask of a GPU. Nothing here waits for it."""

from collections.abc import Callable
from typing import Any

from exporter.probes.torch_api.patches import torch


def uses_cuda() -> bool:
    return bool(torch().cuda.is_initialized())


def capture_test() -> Callable[[], bool]:
    """Whether the current stream is being captured into a graph."""
    return getattr(torch()._C, "_cuda_isCurrentStreamCapturing", bool)


def current_stream(index: int | None) -> Any:
    return torch().accelerator.current_stream(index)


def mark_stream(index: int | None) -> Callable[[], bool]:
    event = torch().Event()
    event.record(current_stream(index))
    return event.query  # type: ignore[no-any-return]


def use_device(index: int) -> None:
    """For this thread only."""
    torch()._C._accelerator_setDeviceIndex(index)


def most_used_device() -> int | None:
    """By the allocator's own accounts, so that no context is created."""
    cuda = torch().cuda
    size, index = max((cuda.memory_reserved(each), each) for each in range(cuda.device_count()))
    return index if size else None


def device_uuid(index: int | None) -> str:
    return f"GPU-{torch().cuda.get_device_properties(index).uuid}"


def nccl_version() -> str:
    if not torch().distributed.is_nccl_available():
        return ""
    return ".".join(map(str, torch().cuda.nccl.version()))


def free_memory(index: int | None) -> int:
    return int(torch().cuda.mem_get_info(index)[0])
