"""What a watcher leaves on each board, so that its successor goes on where it stopped."""

import contextlib
import time
from dataclasses import dataclass, field, replace

from exporter import board
from exporter.model.codec import decode, encode
from exporter.model.snapshots import State

_LONGEST_GAP = 30.0  # without a watcher; after more, the job was most likely suspended as well


@dataclass(frozen=True)
class Handover:
    """A rank's clocks at one value of its progress counter, and what its job has taught."""

    progress: int
    state: State
    stalled: float
    quiet: float
    pauses: dict[str, float] = field(default_factory=dict)  # as `Limits.pauses`
    written_at: float = field(default_factory=time.monotonic)


def leave(shared: board.Board, handover: Handover) -> None:
    with contextlib.suppress(ValueError):  # too large
        shared.write(board.HANDOVER, encode(handover))


def take(shared: board.Board) -> Handover | None:
    """The gap counts as time without progress, but not as quiet: the rank may have worked."""
    try:
        left = decode(Handover, shared.read(board.HANDOVER))
    except ValueError:
        return None
    gap = time.monotonic() - left.written_at
    return replace(left, stalled=left.stalled + gap) if gap < _LONGEST_GAP else left
