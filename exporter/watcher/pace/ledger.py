"""The account of one rank's wall time."""

import contextlib
import math
import time
from dataclasses import dataclass, field

from exporter import board
from exporter.model.codec import decode, encode

KINDS = ("step", *board.TIMED_KINDS, "startup", "hung")


@dataclass
class Ledger:
    """It is kept on the rank's board, so that the next watcher goes on with it."""

    born_at: float  # on the monotonic clock
    seen: dict[str, float] = field(default_factory=dict)  # as the rank counts, knowing of no hang
    totals: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    profiled_at: float = 0.0
    is_hung: bool = False

    @classmethod
    def open(cls, shared: board.Board, age: float) -> "Ledger":
        with contextlib.suppress(ValueError):
            return decode(cls, shared.read(board.LEDGER))
        return cls(time.monotonic() - age)

    def save(self, shared: board.Board) -> None:
        shared.write(board.LEDGER, encode(self))

    def settle(self, shared: board.Board) -> None:
        """The rank writes while we read, so a kind can seem to fall. It then waits to catch up."""
        for kind, seconds in self._counted(shared).items():
            if 0 < (more := seconds - self.seen.get(kind, 0.0)) < math.inf:
                self.seen[kind] = seconds
                self.totals["hung" if self.is_hung else kind] += more

    def _counted(self, shared: board.Board) -> dict[str, float]:
        reals, kinds = shared.reals, board.TIMED_KINDS
        now = time.monotonic()
        spent = list(reals[board.SPENT : board.SPENT + len(kinds)])
        kind, since = shared.cells[board.OPEN_KIND], reals[board.OPEN_SINCE]
        collecting = max(now - began, 0.0) if (began := reals[board.GC_BEGAN]) else 0.0
        spent[board.GC] += collecting
        if since and 0 <= kind < len(kinds):
            spent[kind] += max(now - spent[board.GC] - since, 0.0)
        rest = now - sum(spent) - self.born_at
        startup = (ended - self.born_at) if (ended := reals[board.STARTED_UP]) else rest
        return {"step": rest - startup, "startup": startup, **dict(zip(kinds, spent, strict=True))}
