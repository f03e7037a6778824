"""The rank's GPU, as far as we may touch it: we never wait for it, nor create a context on it."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from exporter import board
from exporter.probes import torch_api
from exporter.probes.board_writer import BoardWriter

_LEAST_HELD = 32 << 20  # bytes of tensors that timed calls may always keep alive
_SHARE_OF_FREE = 4
_LOOK_EVERY = 10.0


class Gpu:
    """Says which GPU the rank uses, and whether its training stream is held up."""

    def __init__(self, writer: BoardWriter) -> None:
        self._writer = writer
        self.index: int | None = None  # of the last collective's tensors
        self.captures: set[int] = set()  # graphs. Any question to the device would break them.
        self.training_stream: Any = None
        self._held, self._most_held, self._wants_more = 0, _LEAST_HELD, False
        self._published: int | None = None
        self._look_at = 0.0

    def mark_stream(self) -> Callable[[], bool]:
        """A test of whether the current stream has got to this point."""
        return torch_api.mark_stream(self.index)

    def reserve(self, size: int) -> bool:
        """Whether tensors of that size may be kept alive until their collective ends."""
        if size and self._held + size > self._most_held:
            self._wants_more = True
            return False
        self._held += size
        return True

    def release(self, size: int) -> None:
        self._held -= size

    def on_step(self) -> None:
        if self.index is not None:
            self.training_stream = torch_api.current_stream(self.index)

    def bind_own_thread(self) -> None:
        """On a thread that has chosen no device, CUDA would create a context on the first."""
        if self.index is not None and not self.captures:
            torch_api.use_device(self.index)

    def note_stream(self, in_doubt: bool) -> None:
        """While the stream is held up, nothing that the host does can reach the device."""
        held_up = False
        if in_doubt and self.index is not None and not self.captures:
            held_up = not (self.training_stream or torch_api.current_stream(self.index)).query()
        self._writer.cells[board.STREAM_HELD_UP] = held_up

    def look(self) -> None:
        """Runs on our own thread, a few times a second."""
        if self.captures or not torch_api.uses_cuda():
            return
        index, due = self.index, monotonic() >= self._look_at
        if due:
            index = torch_api.most_used_device() if index is None else index
            if self._wants_more:
                self._most_held = max(_LEAST_HELD, torch_api.free_memory(index) // _SHARE_OF_FREE)
            self._look_at = monotonic() + (0 if index is None else _LOOK_EVERY)
        if index not in (None, self._published):
            self._published = index
            self._writer.publish(gpu=torch_api.device_uuid(index), nccl=torch_api.nccl_version())
