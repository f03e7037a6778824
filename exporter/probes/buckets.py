"""DDP's gradient buckets on a host backend, whose details are read off the training thread.

Amid a backward pass the processor's caches hold nothing of ours, and reading a hook's arguments
takes as long as all the rest. So the hooks record a bare all-reduce, with its position and stack,
and keep their arguments, which are copies. The next poll reads them all at once.
"""

from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.recorder import Call, Group, Recorder, shape

READ_WITHIN = 0.016


class Buckets:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.unread: deque[tuple[Call, Any, Any, list[float]]] = deque()
        self._next_step: list[float] = []  # gets that step's time
        self._stack = (-1, 0)  # of the latest backward pass, which all its buckets share

    def issue(self, group: Group, backward_pass: int, caller: FrameType) -> Call:
        known_pass, stack = self._stack
        if known_pass != backward_pass:
            stack = self._recorder.stacks.capture(caller)
            self._stack = (backward_pass, stack)
        return self._recorder.issue(group, board.ALL_REDUCE, None, -1, -1, False, stack)

    def add(self, call: Call, before: Any, after: Any) -> None:
        self._recorder.cells[call[0]] = board.BUCKET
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
                self._recorder.sheet.fault("the sizes of DDP's buckets", error)
            else:
                if described:
                    yield described, work, next_step[0] if next_step else float("inf")

    def describe_early(self, call: Call, args: Any) -> None:
        """It has not got to its second hook, as when another hook or a wrapper blocks."""
        if torch_api.hook_op_reader()(args) == board.ALL_REDUCE and (
            found := shape(board.ALL_REDUCE, args.input_tensors)
        ):
            self._recorder.amend(call, board.ALL_REDUCE, *found, -1)

    def _describe(self, call: Call, args: Any) -> Call | None:
        op = torch_api.hook_op_reader()(args)
        found = None if op is None else shape(op, torch_api.hook_tensors(op, args))
        if op != board.ALL_REDUCE or found is None:
            call[1].only_reduces = False
        if op is None or found is None or not call[1].base:
            self._recorder.retract(call)
            return None
        return self._recorder.amend(call, op, *found, args.root)
