"""DDP's gradient buckets on a host backend, whose details are read off the training thread.

Amid a backward pass the processor's caches hold nothing of ours, and reading a hook's arguments
takes as long as all the rest. So the hooks record a bare all-reduce, with its position and stack,
and keep their arguments, which are copies. The next poll reads them all at once.
"""

from collections import deque
from collections.abc import Iterator
from sys import exc_info
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

from exporter import board
from exporter.board import ALL_REDUCE, BUCKET, HEAP_END
from exporter.probes import torch_api
from exporter.probes.frames import STACK_LIFE, is_native_thread
from exporter.probes.recorder import Call, Group, Recorder, shape

READ_WITHIN = 0.016

# The group, thread and frames of a bucket; the heap's end at which its stack is stale; its record.
_Model = tuple[Group | None, int, list[tuple[CodeType, int]], int, bytes]
_NO_MODEL: _Model = (None, 0, [], 0, b"")


class Buckets:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.unread: deque[tuple[Call, Any, Any, list[float]]] = deque()
        self._next_step: list[float] = []  # gets that step's time
        self._models: dict[int, _Model] = {}  # by the group's slot

    def issue(self, group: Group, thread: int, caller: FrameType) -> Call:
        """A bucket is nearly always issued like the one before it, whose record is then copied."""
        recorder = self._recorder
        owner, issuer, trail, heap_limit, record = self._models.get(group.slot, _NO_MODEL)
        frame: FrameType | None = caller
        for code, instruction in trail:
            if frame is None or frame.f_code is not code or frame.f_lasti != instruction:
                break
            frame = frame.f_back
        else:
            alike = frame is None and owner is group and issuer == thread
            if alike and recorder.cells[HEAP_END] < heap_limit and exc_info()[1] is None:
                return recorder.issue_copy(group, ALL_REDUCE, record)
        return self._issue_new(group, thread, caller)

    def add(self, call: Call, before: Any, after: Any) -> None:
        self._recorder.cells[call[0]] = BUCKET
        self.unread.append((call, before, after, self._next_step))

    def on_step(self) -> None:
        self._next_step.append(self._recorder.reals[board.LAST_STEP_AT])
        self._next_step = []

    def read(self) -> Iterator[tuple[Call, Any, float]]:
        """Each call, its Work, and the time by which DDP has waited for it if it has ended."""
        for _ in range(len(self.unread)):
            call, before, after, next_step = self.unread.popleft()
            try:
                described, work = self._describe(call, before), after.work
            except Exception as error:
                call[1].only_reduces = False
                self._recorder.complete(call)
                self._recorder.writer.fault("the sizes of DDP's buckets", error)
            else:
                if described:
                    yield described, work, next_step[0] if next_step else float("inf")

    def describe_early(self, call: Call, args: Any) -> None:
        """It has not got to its second hook, as when another hook or a wrapper blocks."""
        if torch_api.hook_op_reader()(args) == ALL_REDUCE and (
            found := shape(ALL_REDUCE, args.input_tensors)
        ):
            self._recorder.amend(call, ALL_REDUCE, *found, -1)

    def _issue_new(self, group: Group, thread: int, caller: FrameType) -> Call:
        recorder = self._recorder
        stack = recorder.stacks.capture(caller)
        call = recorder.issue(group, ALL_REDUCE, None, -1, -1, False, stack)
        if exc_info()[1] is None and not is_native_thread():  # whose stack includes another's
            trail = [(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(caller)]
            model = (group, thread, trail, stack + STACK_LIFE, recorder.copy(call))
            self._models[group.slot] = model
        return call

    def _describe(self, call: Call, args: Any) -> Call | None:
        op = torch_api.hook_op_reader()(args)
        found = None if op is None else shape(op, torch_api.hook_tensors(op, args))
        if op != ALL_REDUCE or found is None:
            call[1].only_reduces = False
        if op is None or found is None or not call[1].base:
            self._recorder.retract(call)
            return None
        return self._recorder.amend(call, op, *found, args.root)
