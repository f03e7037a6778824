"""Collectives: the hooks and operators that they pass, and what says that they have ended."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from exporter import board
from exporter.probes.torch_api.patches import Function, Patches, c10d, native, torch

_HOOK_ID = 0x68616E67
# The first that fits names the op, in a hook's, an operator's or the recorder's spelling.
_FAMILIES = sorted(
    ((name.replace("_", ""), op) for op, name in enumerate(board.OPS[: board.INIT])),
    key=lambda family: -len(family[0]),
)
_ROOTS = ("root_rank", "dst", "src")
_SIZED_BY_OUTPUT = (board.ALL_GATHER, board.SCATTER, board.RECV)


class Status(NamedTuple):
    enqueued: int
    started: int
    completed: int


class Observer(Protocol):
    def begin(
        self, op: int, tensors: Sequence[Any], root: int, is_async: bool, on_cpu: bool
    ) -> None: ...
    def end(self, work: Any) -> None: ...
    def raised(self, error: BaseException) -> None: ...


Find = Callable[[str], Observer | None]  # by torch's name for the group
Recorded = Callable[[], int]  # the thread whose call is on the board already


def _op(spelling: str) -> int | None:
    plain = spelling.lower().replace("_", "")
    return next((op for name, op in _FAMILIES if plain.startswith(name)), None)


@cache
def has_hooks() -> bool:
    return hasattr(native().ProcessGroup, "register_post_hook")


def add_hooks(process_group: Any, before: Function, after: Function) -> None:
    process_group.register_pre_hook(_HOOK_ID, before)
    process_group.register_post_hook(_HOOK_ID, after)


def remove_hooks(process_group: Any) -> None:
    process_group.unregister_pre_hook(_HOOK_ID)
    process_group.unregister_post_hook(_HOOK_ID)


@cache
def hook_op_reader() -> Callable[[Any], int | None]:
    ops = {each.value: _op(name) for name, each in native().HookOpName.__members__.items()}
    return lambda args: ops[args.name.value]


def hook_tensors(op: int, args: Any) -> Any:
    """Those whose total size all members must agree on."""
    return args.output_tensors if op in _SIZED_BY_OUTPUT else args.input_tensors


def backward_code() -> Any:
    """The code of the innermost frame while autograd's C++ runs."""
    try:
        return torch().autograd.graph._engine_run_backward.__code__
    except AttributeError:
        return None


def barrier_is_on_cpu(args: Any) -> bool:
    device = getattr(args, "device", None)
    return not torch().cuda.is_initialized() if device is None else bool(device.type == "cpu")


def intercept_operators(
    patches: Patches, find: Find, recorded: Recorded, fault: Callable[[str, Exception], None]
) -> None:
    """Put a kernel before each c10d operator that passes no hook: all of them on an older torch."""
    library = torch().library.Library("c10d", "IMPL")
    patches.on_undo(library._destroy)
    names = ["monitored_barrier_"] if has_hooks() else _OPERATORS
    for name in names:
        if (op := _op(name)) is not None and hasattr(torch().ops.c10d, name):
            kernel = _kernel(getattr(torch().ops.c10d, name).default, op, find, recorded, fault)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)


_OPERATORS = (
    "send", "recv_", "recv_any_source_", "allreduce_", "allreduce_coalesced_", "broadcast_",
    "reduce_", "allgather_", "_allgather_base_", "allgather_coalesced_",
    "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_", "alltoall_", "alltoall_base_", "gather_",
    "gather_into_tensor_", "scatter_", "barrier", "monitored_barrier_",
)  # fmt: skip


def _kernel(
    operator: Any, op: int, find: Find, recorded: Recorded, fault: Callable[..., None]
) -> Function:
    names = [argument.name for argument in operator._schema.arguments]
    group_at = names.index("process_group")
    # Outputs come before inputs; these are the tensors whose size the members must agree on.
    tensors_at = group_at - 1 if op in (board.REDUCE_SCATTER, board.GATHER) else 0
    root_at = next((names.index(name) for name in _ROOTS if name in names), None)
    async_at = names.index("async_op") if "async_op" in names else len(names)
    is_barrier = op in (board.BARRIER, board.MONITORED_BARRIER)
    backend_select = torch()._C.DispatchKey.BackendSelect
    unbox_group, unbox_work = native().ProcessGroup.unbox, native().Work.unbox
    redispatch = operator._handle.redispatch_boxed

    def kernel(keyset: Any, *args: Any) -> Any:
        if get_ident() == recorded():
            return redispatch(keyset.remove(backend_select), *args)
        observer = None
        try:
            if observer := find(unbox_group(args[group_at]).group_name):
                observer.begin(
                    op,
                    () if is_barrier else _flat(args[tensors_at]),
                    -1 if root_at is None else args[root_at],
                    args[async_at] if async_at < len(args) else True,
                    is_barrier and args[0].is_cpu,
                )
        except Exception as error:
            fault("collectives", error)
        try:
            result = redispatch(keyset.remove(backend_select), *args)
        except BaseException as error:
            if observer:
                observer.raised(error)
            raise
        try:
            if observer:
                work = result[-1] if isinstance(result, tuple) else result
                observer.end(None if work is None else unbox_work(work))
        except Exception as error:
            fault("collectives", error)
        return result

    return kernel


def _flat(tensors: Any) -> Sequence[Any]:
    if not isinstance(tensors, list):
        return (tensors,)
    if tensors and isinstance(tensors[0], list):
        return [tensor for inner in tensors for tensor in inner]
    return tensors


def watch_waits(patches: Patches, wrap: Callable[[Function], Function]) -> None:
    patches.wrap(native().Work, "wait", wrap)


def watch_all_reduce(
    patches: Patches, wrap: Callable[[Function, type, Function], Function]
) -> None:
    """`wrap` also gets a function that tells, from a call's options, whether it may not block."""
    public = getattr(inspect.unwrap(c10d().all_reduce), "__code__", None)

    def caller_is_async(_: Any) -> Any:
        caller = sys._getframe(2)
        return caller.f_code is not public or caller.f_locals["async_op"]

    says_so = hasattr(native().AllreduceOptions, "asyncOp")
    plain_tensor, is_async = torch().Tensor, attrgetter("asyncOp") if says_so else caller_is_async
    patches.wrap(native().ProcessGroup, "allreduce", lambda old: wrap(old, plain_tensor, is_async))


def watch_coalescing(
    patches: Patches, started: Callable[[str], None], ended: Callable[[str, Any], None]
) -> None:
    """A batch of calls ends as one, with a Work that passes no hook."""

    def wrap_start(original: Function) -> Function:
        def _start_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if self._device_types:
                started(self.group_name)
            return result

        return _start_coalescing

    def wrap_end(original: Function) -> Function:
        def _end_coalescing(self: Any, *args: Any, **kwargs: Any) -> Any:
            work = None
            try:
                work = original(self, *args, **kwargs)
            finally:
                if self._device_types:
                    ended(self.group_name, work)
            return work

        return _end_coalescing

    patches.wrap(native().ProcessGroup, "_start_coalescing", wrap_start)
    patches.wrap(native().ProcessGroup, "_end_coalescing", wrap_end)


def result_future(work: Any) -> Any:
    """A future that is done when the operation is and holds no tensor, if the Work has one."""
    try:
        return work.get_future_result()
    except (AttributeError, RuntimeError):
        return None


def failure(ended: Any) -> str:
    """Why a completed Work or result future failed; empty if it did not."""
    if hasattr(ended, "get_future"):
        try:
            future = ended.get_future()
        except RuntimeError:
            return ""
    else:
        future = ended
    try:
        value = future.value() if future.done() else 0
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:1000]
    codes = {1: "timed out", 2: "communication error"}  # torch's WorkResult
    return codes.get(value, "") if isinstance(value, int) else ""


def is_capturing() -> bool:
    cuda = torch().cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def status_key(backend: Any) -> str | None:
    """Classic NCCL's key in the recorder's status. Only there does a synchronous call need it."""
    is_classic = backend.name() == "nccl" and hasattr(backend, "uid")
    return str(backend.uid) if is_classic and hasattr(native(), "_dump_nccl_trace_json") else None


def sequence_number(backend: Any) -> int:
    return int(backend._get_sequence_number_for_group())


def classic_nccl_status() -> dict[str, Status]:
    """Without entries, this dump makes no CUDA call."""
    statuses = json.loads(native()._dump_nccl_trace_json(False)).get("pg_status", {})
    return {
        key: Status(*(int(status[f"last_{name}_collective"]) for name in Status._fields))
        for key, status in statuses.items()
    }


def flight_record() -> Any:
    """Without stacks, whose symbolising has hung jobs. Classic NCCL's is not read from here."""
    dump = getattr(native(), "_dump_fr_trace_json", None)
    if dump is None:
        return None
    with contextlib.suppress(TypeError):  # this torch has only one recorder
        if (record := json.loads(dump(True, False, "nccl2"))).get("entries"):
            return record
    return json.loads(dump(True, False))


def device_durations(classic: bool) -> Iterator[tuple[int, str, int, float]]:
    """The record number, group name, op and seconds of each timed entry."""
    if classic:
        dump = native()._dump_nccl_trace_json(True)
    else:
        dump = native()._dump_fr_trace_json(True, False, "nccl2")
    for entry in json.loads(dump).get("entries", ()):
        op = _op(entry["profiling_name"].partition(":")[2])
        if op is not None and "duration_ms" in entry:
            yield entry["record_id"], entry["process_group"][0], op, entry["duration_ms"] / 1000
