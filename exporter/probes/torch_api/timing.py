"""The places where a step's time goes to something else, or to waiting for other ranks."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

from exporter.probes.torch_api.patches import Function, Patches, torch

Wrap = Callable[[Function], Function]


class Timer(Protocol):
    """Gives the time to one kind after another."""

    def enter(self, kind: int) -> int | None: ...
    def switch(self, kind: int) -> int: ...


class Waits(Protocol):
    """Is told of each wait, while it is timing."""

    timing: bool
    stream: Any

    def begin(self) -> None: ...
    def end(self) -> None: ...


def timed_as(timer: Timer, kind: int) -> Wrap:
    is_compiling = torch().compiler.is_dynamo_compiling

    def wrap(original: Function) -> Function:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (before := timer.enter(kind)) is None:
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                timer.switch(before)

        return timed

    return wrap


def watch_loaders(patches: Patches, wrap: Wrap) -> None:
    module = sys.modules["torch.utils.data.dataloader"]
    patches.wrap(module.DataLoader, "__iter__", wrap)  # which starts the workers
    patches.wrap(module._BaseDataLoaderIter, "__next__", wrap)


def watch_saves(patches: Patches, wrap: Wrap) -> None:
    """Below `torch.save`, which the job may have imported by name already."""
    for name in ("_save", "_legacy_save"):
        patches.wrap(torch().serialization, name, wrap)


def watch_sharded_saves(patches: Patches, module: Any, wrap: Wrap) -> None:
    for name in ("_save_state_dict", "async_save"):
        patches.wrap(module, name, wrap)


def watch_compiler(patches: Patches, module: Any, timer: Timer, kind: int) -> None:
    """Not as registered callbacks, which `torch.compiler.reset()` drops."""
    outer: list[int | None] = []

    def wrap_start(original: Function) -> Function:
        def run_start_callbacks(*args: Any) -> Any:
            outer.append(timer.enter(kind))
            return original(*args)

        return run_start_callbacks

    def wrap_end(original: Function) -> Function:
        def run_end_callbacks(*args: Any) -> Any:
            if outer and (before := outer.pop()) is not None:
                timer.switch(before)
            return original(*args)

        return run_end_callbacks

    patches.wrap(module.CompilationCallbackHandler, "run_start_callbacks", wrap_start)
    patches.wrap(module.CompilationCallbackHandler, "run_end_callbacks", wrap_end)


def _waiting(waits: Waits, concerns: Callable[[Any], bool]) -> Wrap:
    is_compiling = torch().compiler.is_dynamo_compiling

    def wrap(original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not (waits.timing and concerns(self)):
                return original(self, *args, **kwargs)
            waits.begin()
            result = original(self, *args, **kwargs)
            waits.end()
            return result

        return method

    return wrap


def watch_stream_waits(patches: Patches, waits: Waits) -> None:
    """FSDP makes its calls on other streams, and has the training stream wait for those."""
    wrap = _waiting(waits, lambda own: own.stream_id == getattr(waits.stream, "stream_id", None))
    patches.wrap(torch().cuda.Stream, "wait_event", wrap)


def watch_functional_waits(patches: Patches, module: Any, waits: Waits) -> None:
    """DTensor's calls are waited for in C++, below these."""
    wrap = _waiting(waits, lambda tensor: not tensor.completed)
    for name in ("trigger_wait", "wait"):
        patches.wrap(module.AsyncCollectiveTensor, name, wrap)


def backward_pass() -> int:
    """A number for the backward pass that this thread works on, or -1."""
    return torch()._C._current_graph_task_id()  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    torch().autograd.Variable._execution_engine.queue_callback(callback)


def timed_mark(stream: Any) -> Any:
    """An event on that stream, or None if it is being captured or is not the current one."""
    current = torch().accelerator.current_stream(stream.device_index)
    if current != stream or torch()._C._cuda_isCurrentStreamCapturing():
        return None
    event = torch().Event(enable_timing=True)
    event.record(stream)
    return event
