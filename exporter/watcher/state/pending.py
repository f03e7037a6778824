"""Which of a rank's pending operations hold it up."""

import linecache
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from exporter import board
from exporter.diagnosis.stacks import in_torch_wait
from exporter.model.snapshots import Operation, Stack
from exporter.watcher.sources.board_reader import Entry

# Calls that spin until the device has caught up. Being native, they show only in the source line.
_DEVICE_WAIT = re.compile(r"\.(item|cpu|tolist|numpy|nonzero|synchronize)\(")
PROMPT = re.compile(r"(?<![\w.])input\(")
_OPERATOR_CALLS = ("/torch/_ops.py", "/_functional_collectives.py")


def with_live_stacks(entries: Sequence[Entry], stacks: Mapping[int, Stack]) -> list[Entry]:
    """A blocking call may have had no stack taken at issue; its thread is still inside it."""
    return [
        Entry(replace(operation, stack=stacks.get(record.thread, ())), record)
        if record.state == board.AWAITED and not operation.stack
        else Entry(operation, record)
        for operation, record in entries
    ]


def is_background(record: board.Record, training_thread: int, last_step_at: float) -> bool:
    """A listener's recv, or a call to a host backend that has not kept the job from stepping."""
    if record.state >= board.QUEUED:
        return False
    if record.state == board.AWAITED and record.thread == training_thread:
        return False
    return record.issued_at < last_step_at or record.op == board.RECV


def holding(entries: Sequence[Entry], stack: Stack) -> tuple[Operation, ...]:
    """The oldest pending collective of each group, and the sends and recvs, that it waits for."""
    in_operator = bool(stack) and stack[0].file.endswith(_OPERATOR_CALLS)
    candidates = []
    for entry in entries:
        record = entry.record
        if record.state == board.UNTOLD and not (in_operator and record.seq > 0):
            continue  # it may have ended long ago
        if record.is_unread_bucket:
            continue  # it is brand new, or the rank holds the GIL, which DDP's wait does not
        candidates.append(entry)
    awaited = [entry for entry in candidates if entry.record.state == board.AWAITED]
    groups = {
        operation.group for operation, _ in awaited or candidates if not operation.is_transfer
    }
    waits = []
    for entry in candidates:
        operation = entry.operation
        if operation.is_transfer and (not awaited or entry.record.state == board.AWAITED):
            waits.append(operation)
        elif not operation.is_transfer and operation.group in groups:
            groups.remove(operation.group)
            waits.append(operation)
    return tuple(waits)


def is_blocked(entries: Sequence[Entry], stack: Stack, training_thread: int) -> bool:
    """Whether the training thread is inside a wait, so that its CPU time is only spinning."""
    records = [entry.record for entry in entries]
    if any(r.state == board.AWAITED and r.thread == training_thread for r in records):
        return True
    if in_torch_wait(stack):
        return True
    on_device = any(record.state >= board.QUEUED for record in records)
    return on_device and bool(stack and _DEVICE_WAIT.search(source_line(stack)))


def source_line(stack: Stack) -> str:
    return linecache.getline(stack[0].file, stack[0].line) if stack else ""
