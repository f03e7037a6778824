"""Learning that an operation has ended.

We poll, and never register a callback: that would make one of torch's threads wait for the GIL,
and deadlock any code that waits for the operation while it holds the GIL.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.board_writer import describe
from exporter.probes.buckets import Buckets
from exporter.probes.frames import is_the_jobs_own
from exporter.probes.recorder import SEQ, Call, Group, Recorder

FASTEST_POLL, _DEVICE_POLL = 0.004, 0.1
_LONGEST_RETURN = 2.0
_POLL_SHARE = 0.2  # of the operation's age; its end is put halfway between two polls


@dataclass(slots=True)
class _Queued:
    calls: list[Call]  # several for a coalesced batch
    result: Any  # a future that holds no tensor; None if the backend returned no Work
    seq: int  # the backend's own number for the group's last collective
    transfers: int  # and for its last send, recv or batch of them, which it counts apart


@dataclass
class DeviceQueue:
    """What one group has queued on a device, in order."""

    backend: Any
    status_key: str | None  # set for classic NCCL, whose watchdog publishes a status
    items: deque[_Queued] = field(default_factory=deque)
    batch: list[Call] | None = None  # while calls are being coalesced
    transfers: int = 0
    transfers_ended: int = 0


@dataclass(slots=True)
class Lane:
    """Room for one call that takes the shortcut. Unlike a dictionary, it is all but free."""

    thread: int = 0  # inside that call, which the hooks must leave alone
    work: Any = None  # until it is awaited, which is nearly always at once
    call: Any = None


class Completions:
    def __init__(self, recorder: Recorder, poll_within: Callable[[float], None]) -> None:
        self.recorder, self._cells, self.poll_within = recorder, recorder.cells, poll_within
        self.buckets = Buckets(recorder)
        self.works: dict[Any, Call] = {}  # of host backends, until they end or are awaited
        self.lane = Lane()
        self._results: dict[Call, Any] = {}  # better evidence than the Work, where there is some
        self._unheard: list[Call] = []
        self.queues: dict[Group, DeviceQueue] = {}
        self._polling = threading.Lock()
        self._polled_at = 0.0
        self._closed = False

    def on_host(self, call: Call, work: Any) -> None:
        """An asynchronous call to a backend, such as Gloo, whose Work ends when the call does."""
        self._follow(call, work)
        self.poll_within(FASTEST_POLL)

    def on_device(self, queue: DeviceQueue, calls: list[Call], work: Any) -> None:
        """A call to a backend, such as NCCL, that returns once the work is queued."""
        for call in calls:
            self._cells[call[0]] = board.QUEUED
        if queue.batch is not None:
            queue.batch += calls
            return
        result = None if work is None else torch_api.result_future(work)
        if result is None and queue.status_key is None:
            self._give_up(calls)
            return
        seq = torch_api.sequence_number(queue.backend) if queue.status_key else 0
        queue.transfers += calls[0][2] <= board.RECV
        queue.items.append(_Queued(calls, result, seq, queue.transfers))

    def wrap_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        take, cells, complete = self.works.pop, self._cells, self.recorder.complete
        awaited, lane, clear_lane = board.AWAITED, self.lane, self._clear_lane

        # pybind11 tells this from a Python override by its name and its first argument.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is lane.work:
                clear_lane()
            call = take(self, None)
            if call is None:
                return original(self, *args, **kwargs)
            state, cells[call[0]] = cells[call[0]], awaited
            try:
                ended = original(self, *args, **kwargs) if args or kwargs else original(self)
            except BaseException as error:
                interrupted(self, call, state, error, bool(args or kwargs))
                raise
            try:
                complete(call)
            except Exception as error:
                fault("collectives", error)
            return ended

        interrupted, fault = self.wait_raised, self.recorder.writer.fault
        return wait

    def poll(self, *, status: bool = True) -> float:
        """Record what has ended, and return the seconds until it is worth looking again."""
        if not self._polling.acquire(blocking=False):
            return FASTEST_POLL
        try:
            if self._closed:
                return float("inf")
            delay = self._poll_hosts()
            if self.queues:
                self._poll_devices(status)
                return min(delay, _DEVICE_POLL)
            return delay
        finally:
            self._polling.release()

    def on_step(self) -> None:
        if self.buckets.unread:
            self.buckets.on_step()
        if self.works or self.queues or self.lane.work is not None:
            self.poll(status=False)
        while self._unheard:
            self.recorder.complete(self._unheard.pop())

    def forget(self, group: Group) -> None:
        """The group is being destroyed, so nothing of it is pending any more."""
        self.poll()
        self._clear_lane()
        self.queues.pop(group, None)
        for work, call in list(self.works.items()):
            if call[1] is group:
                self.works.pop(work, None)

    def close(self) -> None:
        """A daemon thread that is inside torch while Python shuts down aborts the process."""
        self.poll()
        self._closed = True
        if self._polling.acquire(timeout=0.2):
            self._polling.release()

    def wait_raised(
        self, work: Any, call: Call, state: int, error: BaseException, timed: bool
    ) -> None:
        with self.recorder.writer.guard("collectives"):
            still_running = timed and call[2] > board.RECV and not work.is_completed()
            if still_running or not isinstance(error, Exception) or is_the_jobs_own(error):
                self._cells[call[0]] = board.IN_FLIGHT if state == board.AWAITED else state
                self.works[work] = call
            else:
                self.recorder.fail(call, describe(error), in_call=True)

    def _follow(self, call: Call, work: Any) -> None:
        op = call[2]
        if op == board.REDUCE_SCATTER and (result := torch_api.result_future(work)):
            self._results[call] = result
        untold = op <= board.RECV or (op == board.REDUCE_SCATTER and call not in self._results)
        self._cells[call[0]] = board.UNTOLD if untold else board.IN_FLIGHT
        self.works[work] = call

    def _follow_buckets(self) -> dict[Call, float]:
        """For each, a time after which it cannot have ended."""
        latest_ends = {}
        for call, work, latest_end in self.buckets.read():
            latest_ends[call] = latest_end
            if work is None:
                self.recorder.complete(call, call[3])
            elif call[2] == board.ALL_REDUCE:
                self.works[work] = call
            else:
                self._follow(call, work)
        return latest_ends

    def _clear_lane(self) -> None:
        lane = self.lane
        if lane.work is not None:
            self.works[lane.work], lane.work = lane.call, None

    def _poll_hosts(self) -> float:
        self._clear_lane()
        youngest, latest_ends = None, self._follow_buckets()
        earlier, now = self._polled_at, time.monotonic()
        self._polled_at = now
        pending, last_step_at = list(self.works.items()), self.recorder.reals[board.LAST_STEP_AT]
        while pending:
            work, call = pending.pop()
            result = self._results.get(call)
            if self._cells[call[0]] == board.UNTOLD:
                # If the job has dropped its Work, nobody will ever tell us.
                unowned = sys.getrefcount(work) <= _OUR_REFERENCES
                if unowned and self._has_returned(call) and self._take(work):
                    self._dropped(call)
            elif not (result.done() if result else work.is_completed()):
                youngest = max(youngest or 0.0, call[3])
                if call[3] < last_step_at and self._cells[call[0]] == board.BUCKET:
                    self._cells[call[0]] = board.IN_FLIGHT  # not DDP's, which would have waited
            elif self._take(work):
                latest = min(now, latest_ends.get(call, now))
                ended_at = (max(earlier, call[3]) + max(latest, call[3])) / 2
                self._end([call], torch_api.failure(result or work), ended_at)
        if self._results:
            waiting = set(self.works.values())
            for call in [call for call in list(self._results) if call not in waiting]:
                del self._results[call]
        for call in [c for c in self._unheard if self._overtaken(c)]:
            with contextlib.suppress(ValueError):
                self._unheard.remove(call)
                self.recorder.complete(call)
        if youngest is None:
            return float("inf")
        return max(FASTEST_POLL, _POLL_SHARE * (time.monotonic() - youngest))

    def _has_returned(self, call: Call) -> bool:
        """Between torch's hook and its return, the job has no reference to the Work yet."""
        latest = max(self.recorder.last_issue, self.recorder.reals[board.LAST_STEP_AT])
        return max(latest, time.monotonic() - _LONGEST_RETURN) > call[3]

    def _take(self, work: Any) -> bool:
        """False if a thread has begun to wait for it meanwhile, and so will record its end."""
        return self.works.pop(work, None) is not None

    def _dropped(self, call: Call) -> None:
        if call[2] <= board.RECV:
            self.recorder.complete(call)
        else:  # C++ may be about to wait for it, as it does for functional collectives
            self._unheard.append(call)

    def _overtaken(self, call: Call) -> bool:
        """Whether its group has issued another collective since."""
        seq = self._cells[call[0] + SEQ]
        return not call[1].base or self._cells[call[1].base + board.POSITION] > seq

    def _poll_devices(self, with_status: bool) -> None:
        busy = [queue for queue in list(self.queues.values()) if queue.items]
        classic = with_status and any(queue.status_key for queue in busy)
        # Count first: the status says nothing of what is queued after it was read.
        lengths = [len(queue.items) for queue in busy]
        statuses = torch_api.classic_nccl_status() if classic else {}
        for queue, length in zip(busy, lengths, strict=True):
            status = statuses.get(queue.status_key or "")
            self._poll_queue(queue, [queue.items.popleft() for _ in range(length)], status)
            if classic and queue.status_key and status is None:
                queue.status_key = None  # the flight recorder is off

    def _poll_queue(
        self, queue: DeviceQueue, items: list[_Queued], status: torch_api.Status | None
    ) -> None:
        last = items[-1]  # if that is a send or recv, equal numbers may be one of each kind
        drained = status is not None and status.completed == status.enqueued
        later_ended = drained and last.result is None
        ended, head = [], None
        for item in reversed(items):
            if item.result is not None:
                done = item.result.done()
            else:  # it ran on the caller's stream, and so before all that was queued after it
                done = later_ended or (status is not None and _is_past(status, item, queue))
            if done:
                later_ended = True
                ended.append(item)
            elif item.result is None and queue.status_key is None:
                self._give_up(item.calls)
            else:
                queue.items.appendleft(head := item)
        for item in reversed(ended):
            queue.transfers_ended += item.calls[0][2] <= board.RECV
            self._end(item.calls, "" if item.result is None else torch_api.failure(item.result))
        # Starts are seen only with timing on; without it the number stays at -1.
        if head and status and status.started > 0 and not queue.transfers:
            state = board.NOT_STARTED if status.started < head.seq else board.QUEUED
            for call in head.calls:
                self._cells[call[0]] = state

    def _end(self, calls: list[Call], failure: str, ended_at: float = 0.0) -> None:
        for call in calls:
            if failure:
                self.recorder.fail(call, failure)
            else:
                self.recorder.complete(call, ended_at)

    def _give_up(self, calls: list[Call]) -> None:
        self.recorder.writer.fault(
            "the end of collectives on the device",
            "the backend does not report it (for NCCL, set TORCH_NCCL_TRACE_BUFFER_SIZE=2000)",
        )
        self._end(calls, "")


def _is_past(status: torch_api.Status, item: _Queued, queue: DeviceQueue) -> bool:
    """The status has one number for whatever ended last, which may be an earlier send or recv."""
    earlier_transfers = range(queue.transfers_ended, item.transfers + 1)
    return status.completed >= item.seq and status.completed not in earlier_transfers


def _count_our_references() -> int:
    works = {object(): None}
    work = next(iter(works))
    return sys.getrefcount(work)


_OUR_REFERENCES = _count_our_references()
