"""Recording a blocking all-reduce on the host from its Python arguments.

Such a call can take as little as 20 µs, and merely reading a hook's arguments adds a quarter.
It also switches threads, after which each of our lines runs from cold caches. So in a tight loop
of equal calls, each takes over the record of the one before it, and calls no function of ours.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from time import monotonic
from typing import Any

from exporter.board import ALL_REDUCE, AWAITED, BUCKETS, DONE, ISSUED, PROGRESS, SUMS
from exporter.probes.collectives import Tap
from exporter.probes.completion import Completions
from exporter.probes.frames import handled_exception, is_the_jobs_own
from exporter.probes.recorder import ISSUED_AT, QUICKEST, RAPID, SEQ, Call
from exporter.probes.torch_api.patches import Function


@dataclass(slots=True)
class _Last:
    """The last call whose record may be taken over."""

    tap: Any = None
    dtype: Any = None
    nbytes: int = 0
    thread: int = 0
    record: int = 0
    issued_at: float = -1.0


def wrap_all_reduce(
    original: Function,
    plain_tensor: Any,
    is_async: Callable[[Any], bool],
    taps: dict[Any, Tap],
    completions: Completions,
) -> Function:
    recorder, lane, last = completions.recorder, completions.lane, _Last()

    def issue(process_group: Any, tensor: Any, thread: int) -> Call | None:
        tap, dtype, size = taps.get(process_group), tensor.dtype, tensor.numel()
        if tap is None or tap.queue is not None or tap.open:
            return None
        if lane.thread and lane.thread != thread:
            return None
        lane.thread = thread
        call = recorder.issue(tap.group, ALL_REDUCE, dtype, size, -1, True)
        if recorder.allow_repeats(call):
            last.tap, last.dtype, last.nbytes = tap, dtype, size * dtype.itemsize
            last.thread, last.record, last.issued_at = thread, call[0], call[3]
        return call

    # pybind11 tells this from a Python override by its name and its first argument.
    def allreduce(self: Any, *args: Any, **kwargs: Any) -> Any:
        thread, call = get_ident(), None
        tensor: Any
        try:
            tensors, options = args
            [tensor] = tensors if type(tensors) is list and not kwargs else [None]
        except ValueError:
            tensor = None
        try:
            if type(tensor) is plain_tensor and tensor.is_cpu and not is_async(options):
                now, cells = monotonic(), recorder.cells
                if (
                    now - last.issued_at < RAPID
                    and handled_exception() is None
                    and tensor.nbytes == last.nbytes
                    # No call from here on, so no other thread can come between.
                    and tensor.dtype is last.dtype
                    and recorder.last_issue is last.issued_at
                    and self is last.tap.process_group
                    and thread == last.thread
                    and cells[at := last.record] == DONE
                    and not lane.thread
                ):
                    base = (group := last.tap.group).base
                    cells[base + ISSUED] += 1
                    cells[base] = cells[at + SEQ] = cells[base] + 1
                    recorder.reals[at + ISSUED_AT] = recorder.last_issue = last.issued_at = now
                    cells[at] = AWAITED
                    lane.thread, call = thread, (at, group, ALL_REDUCE, now)
                else:
                    call = issue(self, tensor, thread)
        except BaseException as error:  # another form of the call, which the hooks will see
            if lane.thread == thread:
                lane.thread = 0
            if not isinstance(error, Exception) or is_the_jobs_own(error):
                raise
        if call is None:
            return original(self, *args, **kwargs)
        try:
            work = original(self, tensors, options)
        except BaseException as error:
            recorder.abandon(call, error)
            raise
        finally:
            if lane.thread == thread:  # a nested call gives it up earlier
                lane.thread = 0
        if work is None:
            recorder.complete(call)
        elif lane.work is None:
            lane.work, lane.call = work, call
        else:
            completions.works[work] = call
        return work

    return allreduce


def wrap_wait(original: Function, completions: Completions) -> Function:
    recorder, lane = completions.recorder, completions.lane
    any_wait = completions.wrap_wait(original)

    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not lane.work or args or kwargs:
            return any_wait(self, *args, **kwargs)
        call, lane.work = lane.call, None
        try:
            ended = original(self)
        except BaseException as error:
            completions.wait_raised(self, call, AWAITED, error, timed=False)
            raise
        at, group, op, issued_at = call
        try:
            if (cell := group.histograms[op]) and group.base:  # `Recorder.complete`, without a call
                seconds, cells = monotonic() - issued_at, recorder.cells
                cells[at] = DONE
                cells[PROGRESS] += 1
                if seconds > QUICKEST:
                    cell += bisect_left(BUCKETS, seconds)
                recorder.reals[cell + SUMS] += seconds
                cells[cell] += 1
            else:
                recorder.complete(call)
        except Exception as error:
            recorder.writer.fault("collectives", error)
        return ended

    return wait
