"""Seeing every collective, send and recv, whoever issues it."""

import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.board_writer import describe
from exporter.probes.buckets import READ_WITHIN
from exporter.probes.completion import Completions, DeviceQueue
from exporter.probes.recorder import Call, Group, Recorder, shape


class Tap:
    """Joins one process group's operations to its place on the board."""

    def __init__(
        self, group: Group, process_group: Any, recorder: Recorder, completions: Completions
    ) -> None:
        self.group, self._recorder, self._completions = group, recorder, completions
        self.process_group = process_group
        self.cpu_is_host, device_backend = torch_api.backends(process_group)
        self.queue: DeviceQueue | None = None
        if device_backend is not None:
            self.queue = DeviceQueue(device_backend, torch_api.status_key(device_backend))
            completions.queues[group] = self.queue
        # By thread: the call between its two hooks, whether it is on the host, whether it blocks,
        # and for one of DDP's buckets the first hook's arguments.
        self.open: dict[int, tuple[Call, bool, bool, Any]] = {}

    def begin(
        self, op: int, tensors: Sequence[Any], root: int, is_async: bool, on_cpu: bool
    ) -> None:
        """`on_cpu` counts only where there are no tensors."""
        thread = get_ident()
        if thread in self.open:
            self._recorder.retract(self.open.pop(thread)[0])
        if (found := shape(op, tensors)) is None:
            return
        on_host = True
        if self.queue is not None:
            on_cpu = tensors[0].is_cpu if tensors else on_cpu
            on_host = on_cpu and self.cpu_is_host
            if not on_cpu and torch_api.is_capturing():  # it runs at replay, where no hook fires
                return
        blocking = on_host and not is_async
        call = self._recorder.issue(self.group, op, found[0], found[1], root, blocking)
        self.open[thread] = (call, on_host, blocking, None)

    def end(self, work: Any) -> None:
        opened = self.open.pop(get_ident(), None)
        if opened is None:
            return
        call, on_host, blocking, _ = opened
        if not on_host and self.queue is not None:
            self._completions.on_device(self.queue, [call], work)
        elif work is None:
            self._recorder.complete(call)
        elif blocking:
            self._completions.works[work] = call
        else:
            self._completions.on_host(call, work)

    def raised(self, error: BaseException) -> None:
        if opened := self.open.pop(get_ident(), None):
            if opened[0][2] == board.MONITORED_BARRIER:  # it waits inside the call
                self._recorder.fail(opened[0], describe(error), in_call=True)
            else:
                self._recorder.abandon(opened[0], error)

    def sweep(self) -> None:
        """No hook fires when a backend refuses a call, so look for threads that have left one."""
        for thread, opened in list(self.open.items()):
            left = thread == get_ident() or not _is_in_torch(thread)
            if left and self.open.get(thread) is opened:
                del self.open[thread]
                self._recorder.retract(opened[0])
            elif opened[3] is not None:
                self._completions.buckets.describe_early(opened[0], opened[3])

    def attach(self) -> None:
        if torch_api.has_hooks():
            torch_api.add_hooks(self.process_group, *self._hooks())

    def detach(self) -> None:
        """A group that still has a hook when it is freed, after Python has ended, segfaults."""
        group, self.process_group = self.process_group, None
        if group is not None and torch_api.has_hooks():
            inside = {*self.open, self._completions.lane.thread} - {0, get_ident()}
            if inside:  # removing a hook takes no lock
                torch_api.keep_forever(group)
            else:
                torch_api.remove_hooks(group)

    def _hooks(self) -> tuple[Callable[[Any], None], Callable[[Any], None]]:
        begin, end, fault = self.begin, self.end, self._recorder.writer.fault
        op_of, tensors_of = torch_api.hook_op_reader(), torch_api.hook_tensors
        group, opened, poll_within = self.group, self.open, self._completions.poll_within
        issue_bucket, add_bucket = self._completions.buckets.issue, self._completions.buckets.add
        backward, lane = torch_api.backward_code(), self._completions.lane
        if self.queue is not None:  # a device's Work must not be kept
            backward = None

        def before(args: Any) -> None:
            if (thread := get_ident()) == lane.thread:
                return
            try:
                try:
                    by_autograd = (caller := sys._getframe(1)).f_code is backward
                except ValueError:  # a native thread
                    by_autograd = False
                if by_autograd and group.only_reduces and thread not in opened:
                    opened[thread] = (issue_bucket(group, thread, caller), True, False, args)
                    return
                op = op_of(args)
                if by_autograd and group.only_reduces is not False:
                    group.only_reduces = op == board.ALL_REDUCE
                if op is None:
                    return
                tensors = tensors_of(op, args)
                on_cpu = bool(tensors) or torch_api.barrier_is_on_cpu(args)
                begin(op, tensors, args.root, args.async_op or op <= board.RECV, on_cpu)
            except Exception as error:
                fault("collectives", error)

        def after(args: Any) -> None:
            if (thread := get_ident()) == lane.thread:
                return
            try:
                if (first_half := opened.get(thread)) and first_half[3] is not None:
                    del opened[thread]
                    add_bucket(first_half[0], first_half[3], args)
                    poll_within(READ_WITHIN)
                else:
                    end(args.work)
            except Exception as error:
                fault("collectives", error)

        return before, after


def _is_in_torch(thread: int) -> bool:
    """False only if the thread has surely left the call that it was in."""
    frame = sys._current_frames().get(thread)
    if frame is None:  # a native thread, or one that has ended
        return True
    while frame is not None:
        if torch_api.is_torch_file(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
