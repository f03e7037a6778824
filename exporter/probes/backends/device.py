"""What is common to backends whose calls return once they are queued on a device."""

import math
from collections import deque
from collections.abc import Callable
from random import Random
from time import monotonic
from typing import Any

from exporter import board
from exporter.board import QUEUED, RECV
from exporter.probes import torch_api
from exporter.probes.backends.base import Backend
from exporter.probes.backends.gpu import Gpu
from exporter.probes.backends.sampling import FASTEST_POLL, LONG, POLL_SHARE, Sampler
from exporter.probes.call_log import Call, CallLog

SLOW_POLL = 0.1
_random = Random().random  # not the module's own generator, which the job has seeded


class DeviceBackend(Backend):
    """One group's calls on a device. As it stands, it serves backends that we know nothing of.

    A call's end shows in its `result`, which torch's watchdog completes, or to its `probe`. A
    probe asks the device at once, but may keep tensors alive, so few calls have one.
    """

    on_device = True

    def __init__(
        self, torch_backend: Any, log: CallLog, gpu: Gpu, poll_within: Callable[[float], None]
    ) -> None:
        self._torch_backend, self._log, self._cells = torch_backend, log, log.cells
        self._gpu, self._poll_within = gpu, poll_within
        self.has_watchdog = True
        self.samplers = [Sampler() for _ in board.OPS]
        # Collectives end in the order of their issue. Sends and recvs may end in any.
        self._collectives: deque[Call] = deque()
        self._transfers: deque[Call] = deque()
        self._timed: deque[Call] = deque()  # collectives
        self._batch: list[Call] | None = None
        self._polled_at = self._thorough_at = 0.0
        self._next_timed_poll = math.inf

    @property
    def is_idle(self) -> bool:
        return not (self._collectives or self._transfers)

    def follow(self, call: Call, work: Any, is_async: bool) -> None:
        self._cells[call.record] = QUEUED
        if (waits := self._log.waits).timing:
            waits.end()
        if self._batch is not None:
            self._batch.append(call)
            return
        if not (self.has_watchdog and self._leave_to_watchdog(call, work)):
            self._time(call, work, is_async, needed=True)
        elif _random() < self.samplers[call.op].chance:
            self.samplers[call.op].chosen()
            self._time(call, work, is_async, needed=False)
        (self._transfers if call.op <= RECV else self._collectives).append(call)
        if call.probe:
            if call.op > RECV:
                self._timed.append(call)
            if self._next_timed_poll == math.inf:
                self._next_timed_poll = FASTEST_POLL
                self._poll_within(FASTEST_POLL)

    def start_batch(self) -> None:
        self._batch = self._batch or []

    def end_batch(self, work: Any) -> None:
        """A batch ends as one, with a Work that passes no hook."""
        calls, self._batch = self._batch or [], None
        for call in calls:
            self.follow(call, work, True)

    def poll(self, *, thorough: bool = False) -> float:
        """Most polls are for the timed calls alone."""
        now = monotonic()
        if thorough := thorough or now >= self._thorough_at + SLOW_POLL:
            self._thorough_at = now
            self._read_status()
        if thorough or self._next_timed_poll < math.inf:
            self._next_timed_poll = math.inf
            self._poll_collectives(now, thorough)
            self._poll_transfers(now)
            if not self._gpu.captures:
                self._polled_at = now
        return min(self._next_timed_poll, SLOW_POLL)

    def close(self) -> None:
        for call in (*self._collectives, *self._transfers):
            self._drop_probe(call)

    def _leave_to_watchdog(self, call: Call, work: Any) -> bool:
        """Arrange for `_is_noticed` to learn of its end. False if only the device can tell."""
        call.result = None if work is None else torch_api.result_future(work)
        return call.result is not None

    def _read_status(self) -> None:
        """Whatever `_is_noticed` needs besides the calls' results."""

    def _is_noticed(self, call: Call) -> bool:
        return call.result is not None and bool(call.result.done())

    def _time(self, call: Call, work: Any, is_async: bool, needed: bool) -> None:
        if work is None and call.op == board.BARRIER:
            call.probe, call.ended_at = lambda: True, monotonic()
        elif work is None or (not is_async and call.dtype is not None):
            call.probe = self._gpu.mark_stream()
        else:
            size = 0 if needed or call.dtype is None else call.size * call.dtype.itemsize
            if not self._gpu.reserve(size):
                return
            call.probe, call.held_bytes = work.is_completed, size
        # Other calls block their host only to connect to their peers, which is no latency.
        blocks = call.op == board.BARRIER and call.seq > 1
        call.timed_from = call.issued_at if blocks else monotonic()

    def _poll_collectives(self, now: float, thorough: bool) -> None:
        queue, timed, ended = self._collectives, self._timed, 0
        while timed and (timed[0].probe is None or self._has_ended(timed[0])):
            call = timed.popleft()
            ended = call.seq if call.probe else ended
        while queue and (queue[0].seq <= ended or (thorough and self._is_noticed(queue[0]))):
            self._end(queue.popleft(), now)
        for call in list(timed)[: None if thorough else 1]:
            self._keep_timing(call, now)

    def _poll_transfers(self, now: float) -> None:
        for _ in range(len(self._transfers)):
            call = self._transfers[0]
            if self._has_ended(call) or self._is_noticed(call):
                self._end(self._transfers.popleft(), now)
            else:
                self._keep_timing(call, now)
                self._transfers.append(self._transfers.popleft())

    def _has_ended(self, call: Call) -> bool:
        return call.probe is not None and not self._gpu.captures and bool(call.probe())

    def _keep_timing(self, call: Call, now: float) -> None:
        if call.probe is None:
            return
        if (age := now - call.timed_from) > LONG and (call.result is not None or call.backend_seq):
            self._drop_probe(call)
        self._next_timed_poll = min(self._next_timed_poll, max(FASTEST_POLL, POLL_SHARE * age))

    def _drop_probe(self, call: Call) -> None:
        self._gpu.release(call.held_bytes)
        call.probe, call.held_bytes = None, 0

    def _end(self, call: Call, now: float) -> None:
        sampler, began = self.samplers[call.op], call.timed_from or call.issued_at
        bounds = (max((call.ended_at or at) - began, 0.0) for at in (self._polled_at, now))
        seconds = sampler.measured(*bounds) if call.probe else sampler.estimated(*bounds)
        if call.probe:
            self._drop_probe(call)
        if call.result is not None and (failure := torch_api.failure(call.result)):
            self._log.fail(call, failure)
        else:
            self._log.complete(call, seconds)
