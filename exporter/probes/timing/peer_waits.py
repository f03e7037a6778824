"""How long a step is blocked by other ranks: on the host's clock, or on the GPU's own."""

from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from exporter.board import TRAINING_THREAD
from exporter.probes import torch_api
from exporter.probes.board_writer import BoardWriter

FEATURE = "waits for other ranks"
_MOST_WAITS = 8192  # in one step; a step with more is left out
Marks = list[tuple[Any, Any, bool]]  # before a wait, after it, and if it follows a send or recv


class PeerWaits:
    """Puts a mark before and after each place where the job can be blocked, while `timing`.

    On a GPU the marks are events on the training stream. The host's time would say nothing there:
    it runs ahead, and issues a call as early for a slow GPU as for a fast one.
    """

    def __init__(self, writer: BoardWriter) -> None:
        self._writer, self._cells = writer, writer.cells
        self.timing = False
        self.stream: Any = None  # the training stream, if the collectives are on a GPU
        self.count = 0  # of the waits in the last step that was timed
        self._marks: Marks = []
        self._began: Any = None
        self._is_transfer = False
        self._backward = -1  # the pass whose end is marked already

    def restart(self, timing: bool, stream: Any) -> Marks | None:
        """At a step. Returns the marks of the one that has ended, if it was timed."""
        marks = self._marks if self.timing else None
        if self._marks:
            self.count, self._marks = len(self._marks), []
        self.timing, self.stream, self._began = timing, stream, None
        return marks

    def issuing(self, is_transfer: bool, on_device: bool) -> None:
        """A synchronous call blocks the stream by itself. DDP waits as the backward pass ends."""
        self._is_transfer = is_transfer
        if (backward := torch_api.backward_pass()) not in (-1, self._backward):
            self._backward = backward
            torch_api.after_backward(self._before_the_last_waits)
        if on_device:
            self.begin()

    def begin(self) -> None:
        self._began = self._mark()

    def end(self) -> None:
        began, self._began = self._began, None
        if began is not None and (ended := self._mark()) is not None:
            self._marks.append((began, ended, self._is_transfer))
            if len(self._marks) >= _MOST_WAITS:
                self.timing = False

    def wrap_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        waits = self

        # pybind11 tells this from a Python override by its name and its first argument.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not waits.timing:
                return original(self, *args, **kwargs)
            waits.begin()
            result = original(self, *args, **kwargs)
            waits.end()
            return result

        return wait

    def _before_the_last_waits(self) -> None:
        """DDP and FSDP have queued their own callbacks by now, so the next one follows those."""
        self.begin()
        with self._writer.guard(FEATURE):
            torch_api.after_backward(self.end)

    def _mark(self) -> Any:
        if self.stream is None:
            return monotonic() if get_ident() == self._cells[TRAINING_THREAD] else None
        try:
            return torch_api.timed_mark(self.stream)
        except Exception as error:
            self.timing = False
            self._writer.fault(FEATURE, error)
            return None
