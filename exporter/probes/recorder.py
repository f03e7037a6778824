"""The hot path: writes each operation's issue and end to the board."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import cycle
from threading import get_ident
from time import monotonic
from typing import Any

from exporter import board
from exporter.board import (
    AWAITED,
    BUCKETS,
    DONE,
    IN_FLIGHT,
    INIT,
    ISSUED,
    PROGRESS,
    RECORD_CELLS,
    RECV,
    RING,
    RING_END,
    SUMS,
)
from exporter.probes.board_writer import BoardWriter, describe
from exporter.probes.frames import CallStacks, handled_exception, is_the_jobs_own

# A blocking call that follows another this closely has no stack taken at issue. Should it get
# stuck, its thread is still inside it, and the watcher takes the stack from there.
RAPID = 0.00025
QUICKEST = BUCKETS[0]
_pack_record = board.RECORD.pack_into
SEQ, ISSUED_AT, _FIRST_SEQ, _STACK, _EXCEPTION = map(
    board.Record._fields.index, ("seq", "issued_at", "first_seq", "stack", "exception")
)
_UNSIZED = (board.ALL_TO_ALL,)


def shape(op: int, tensors: Sequence[Any]) -> tuple[Any, int] | None:
    """The dtype and size that members must agree on. None if a compiler is only tracing."""
    if not tensors:
        return None, -1
    first = tensors[0]
    if first.is_meta:
        return None
    if op in _UNSIZED:
        return first.dtype, -1
    return first.dtype, first.numel() if len(tensors) == 1 else sum(t.numel() for t in tensors)


class Group:
    """A process group's place on the board."""

    def __init__(self, number: int, slot: int, name: str, members: Sequence[int]) -> None:
        self.number, self.slot, self.name, self.members = number, slot, name, members
        self.base = board.GROUPS + slot * board.GROUP_CELLS
        self.histograms = [0] * (2 * len(board.OPS))  # their cells, once used
        self.only_reduces: bool | None = None  # so far, in calls that autograd's C++ has made


Call = tuple[int, Group, int, float]  # the record's cell, its group, its op, when it was issued


class Recorder:
    def __init__(self, writer: BoardWriter) -> None:
        self.writer = writer
        self.cells, self.reals, self._memory = writer.cells, writer.reals, writer.board.memory
        self.stacks = CallStacks(writer.board)
        self._dtypes: dict[Any, int] = {None: 0}
        self._records = cycle(range(RING, RING_END, RECORD_CELLS))
        self.last_issue = 0.0

    def issue(
        self, group: Group, op: int, dtype: Any, size: int, root: int, blocking: bool,
        stack: int = 0,
    ) -> Call:  # fmt: skip
        # No call or loop comes between reading and writing a cell, so the GIL makes that atomic.
        now = monotonic()
        cells = self.cells
        base = group.base
        rapid = blocking and now - self.last_issue < RAPID
        self.last_issue = now
        if op >= INIT:
            seq = 0
        else:
            cells[base + ISSUED] += 1
            if op > RECV:
                seq = cells[base] = cells[base] + 1
            else:
                seq = -1
        at = next(self._records)
        if cells[at] >= IN_FLIGHT:
            at = self._free_record()
        if not rapid:
            stack = stack or self.stacks.capture()
        handled = handled_exception()
        exception = 0 if handled is None else self.writer.board.store(describe(handled))
        code = self._dtypes.get(dtype)
        _pack_record(
            self._memory, at * 8, AWAITED, 0, group.number, op, seq,
            self._add_dtype(dtype) if code is None else code, size,
            group.members[root] if 0 <= root < len(group.members) else -1,
            stack, exception, get_ident(), now, 0,
        )  # fmt: skip
        return at, group, op, now

    def allow_repeats(self, call: Call) -> bool:
        """Let its record stand for later, equal calls too, unless it says where it came from."""
        cells, at = self.cells, call[0]
        if cells[at + _STACK] or cells[at + _EXCEPTION]:
            return False
        cells[at + _FIRST_SEQ] = cells[at + SEQ]
        return True

    def copy(self, call: Call) -> bytes:
        """Its record, without a state, for `issue_copy`."""
        return bytes(8) + self._memory[(call[0] + 1) * 8 : (call[0] + RECORD_CELLS) * 8]

    def issue_copy(self, group: Group, op: int, record: bytes) -> Call:
        """A collective that differs from an earlier one only in its position and time."""
        now = self.last_issue = monotonic()
        cells, base = self.cells, group.base
        cells[base + ISSUED] += 1
        seq = cells[base] = cells[base] + 1
        at = next(self._records)
        if cells[at] >= IN_FLIGHT:
            at = self._free_record()
        self._memory[at * 8 : (at + RECORD_CELLS) * 8] = record
        cells[at + SEQ] = seq
        self.reals[at + ISSUED_AT] = now
        cells[at] = AWAITED  # last, since it tells a reader that the rest is there
        return at, group, op, now

    def amend(self, call: Call, op: int, dtype: Any, size: int, root: int) -> Call:
        """Give its details to a call that was issued as a collective without any."""
        at, group, _, issued_at = call
        details = {
            "op": op,
            "size": size,
            "root": group.members[root] if 0 <= root < len(group.members) else -1,
            # Last, since it tells a reader that the others are there.
            "dtype": self._dtypes[dtype] if dtype in self._dtypes else self._add_dtype(dtype),
        }
        if op <= RECV:
            self.cells[group.base + board.POSITION] -= 1
            self.cells[at + SEQ] = -1
        for name, value in details.items():
            self.cells[at + board.Record._fields.index(name)] = value
        return at, group, op, issued_at

    def complete(self, call: Call, ended_at: float = 0.0) -> None:
        at, group, op, issued_at = call
        seconds = (ended_at or monotonic()) - issued_at
        cells = self.cells
        cells[at] = DONE
        cells[PROGRESS] += 1
        if op < INIT and group.base:
            cell = group.histograms[op] or self.histogram(group, op)
            if seconds > QUICKEST:
                cell += bisect_left(BUCKETS, seconds)
            self.reals[cell + SUMS] += seconds
            cells[cell] += 1

    def fail(self, call: Call, reason: str, *, in_call: bool = False) -> None:
        """`in_call`: this thread is still inside the call, so its stack can be taken now."""
        at = call[0]
        if in_call and not self.cells[at + _STACK]:
            self.cells[at + _STACK] = self.stacks.capture()
        self.cells[at + 1] = self.writer.board.store(reason)
        self.cells[at] = board.FAILED
        self.cells[board.FAILURES] += 1

    def abandon(self, call: Call, error: BaseException) -> None:
        """Issuing it raised. A signal handler runs only once torch has taken the call."""
        if is_the_jobs_own(error) or not isinstance(error, Exception):
            self.complete(call)
        else:
            self.retract(call)

    def retract(self, call: Call) -> None:
        """The backend refused the call, so it took no position in its group."""
        at, group, op, _ = call
        if 0 < self.cells[at + _FIRST_SEQ] < self.cells[at + SEQ]:  # the calls before it stand
            self.cells[at + SEQ] -= 1
            self.cells[at] = DONE
        else:
            self.cells[at] = 0
        if RECV < op < INIT and group.base:
            self.cells[group.base + board.POSITION] -= 1

    def histogram(self, group: Group, index: int) -> int:
        """The cell of a group's histogram: latency at an op's number, device time after those."""
        self.cells[group.base + board.USED_HISTOGRAMS] |= 1 << index
        cell = group.base + board.GROUP_HISTOGRAMS + index * board.HISTOGRAM_CELLS
        group.histograms[index] = cell
        return cell

    def _free_record(self) -> int:
        for _ in range(64):
            at = next(self._records)
            if self.cells[at] < IN_FLIGHT:
                return at
        return board.OVERFLOW_RECORD

    def _add_dtype(self, dtype: Any) -> int:
        code = self._dtypes.setdefault(dtype, len(self._dtypes))
        names = [str(each or "").removeprefix("torch.") for each in list(self._dtypes)]
        self.writer.publish(dtypes=names)
        return code
