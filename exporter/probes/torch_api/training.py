"""Signs of progress other than collectives, and processes that torch starts."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from exporter.probes.torch_api.patches import Function, Patches, is_torch_file, torch

Signal = Callable[[], None]


class _Mailbox:
    # Dynamo may keep what it finds in a `__dict__`, and a tripwire that is kept never fires.
    __slots__ = ("armed", "optimizer")
    armed: bool
    optimizer: Any


def watch_optimizers(patches: Patches, before: Signal, after: Callable[[Any], None]) -> None:
    hooks, is_compiling = sys.modules["torch.optim.optimizer"], torch().compiler.is_dynamo_compiling

    def pre_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            before()

    def post_hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling():
            mailbox.optimizer = optimizer
        else:
            after(optimizer)

    # A call from compiled code would break its graph, but Dynamo replays an assignment after
    # every run at no such cost. The assignment frees a tripwire, which makes the call.
    class Tripwire:
        def __del__(self) -> None:
            if mailbox.armed and not sys.is_finalizing():
                optimizer, mailbox.optimizer = mailbox.optimizer, Tripwire()
                before()
                after(optimizer)

    mailbox = _Mailbox()
    mailbox.armed, mailbox.optimizer = True, Tripwire()
    patches.on_undo(lambda: setattr(mailbox, "armed", False))
    patches.on_undo(hooks.register_optimizer_step_pre_hook(pre_hook).remove)
    patches.on_undo(hooks.register_optimizer_step_post_hook(post_hook).remove)


def _calling_first(signal: Signal) -> Callable[[Function], Function]:
    is_compiling = torch().compiler.is_dynamo_compiling

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                signal()
            return original(*args, **kwargs)

        return wrapper

    return wrap


def watch_scalers(patches: Patches, progress: Signal) -> None:
    """A step that the scaler skips never reaches the optimizer."""
    patches.wrap(torch().amp.GradScaler, "update", _calling_first(progress))


def watch_evaluations(patches: Patches, begins: Signal) -> None:
    patches.wrap(torch().nn.Module, "eval", _calling_first(begins))


def watch_graphs(
    patches: Patches, begins: Callable[[Any], None], ends: Callable[[Any], None], progress: Signal
) -> None:
    """`begins` and `ends` get a graph that is being captured."""

    def wrap_begin(original: Function) -> Function:
        def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            begins(self)
            try:
                return original(self, *args, **kwargs)
            except BaseException:
                ends(self)
                raise

        return capture_begin

    def wrap_end(original: Function) -> Function:
        def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(self, *args, **kwargs)
            finally:
                ends(self)

        return capture_end

    patches.wrap(torch().cuda.CUDAGraph, "capture_begin", wrap_begin)
    patches.wrap(torch().cuda.CUDAGraph, "capture_end", wrap_end)
    # A replayed graph passes no hook, though it may hold a whole step.
    patches.wrap(torch().cuda.CUDAGraph, "replay", _calling_first(progress))


def watch_spawn(patches: Patches, started: Callable[[int], None]) -> None:
    def wrap(original: Function) -> Function:
        def _wrap(fn: Any, i: int, *args: Any, **kwargs: Any) -> Any:
            started(i)
            return original(fn, i, *args, **kwargs)

        return _wrap

    patches.wrap(sys.modules["torch.multiprocessing.spawn"], "_wrap", wrap)


def spawn_index() -> int | None:
    """This process's index, if we are already inside a function that `mp.spawn` runs."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "_wrap" and is_torch_file(code.co_filename):
            index = frame.f_locals.get("i")
            return index if isinstance(index, int) else None
        frame = frame.f_back
    return None


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
