"""Which of a dump's entries have not finished. There are three recorders, and they differ.

Classic NCCL marks a call `completed` when it finds the call's CUDA event done, and gives a batch
one number. Its status counts collectives or transfers, whichever came last. Gloo's own recorder,
as in torch 2.13, only marks a call `retired`, even a failed one, and records no send or recv. Its
status counts all calls from 1. The recorder that serves every backend in torch 2.16 numbers each
call, and its status counts them all from 0.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from exporter.model.snapshots import POINT_TO_POINT
from exporter.readers.flight.parse import HISTORY, Entry, Record, Status

_PENDING_KEPT = 64
_FINISHED_KEPT = 32
_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")
_PEER = re.compile(r"(?:->|<-)([0-9]{1,7})$")


class Kind(NamedTuple):
    """What a name such as `nccl:send 0->1` says."""

    backend: str
    op: str  # as the probes name it
    peer: int | None = None  # in the group's own numbering

    @property
    def is_classic(self) -> bool:
        return self.backend in ("nccl", "xccl")

    @property
    def is_transfer(self) -> bool:
        return self.op in POINT_TO_POINT


@lru_cache(maxsize=4096)
def kind_of(profiling_name: str) -> Kind:
    backend, _, spelling = profiling_name.rpartition(":")
    word = spelling.partition(" ")[0].lower()
    plain = word.replace("_", "")
    if plain.startswith(POINT_TO_POINT):
        peer = _PEER.search(spelling)
        return Kind(backend, plain[:4], int(peer[1]) if peer else None)
    if "barrier" in plain:
        return Kind(backend, "barrier")
    return Kind(backend, next((op for op in _OPS if plain.startswith(op.replace("_", ""))), word))


def is_finished(entry: Entry) -> bool:
    return entry.retired or entry.state == "completed"


def in_one_batch(first: Entry, second: Entry) -> bool:
    return (
        first.pg_id == second.pg_id
        and first.collective_seq_id == second.collective_seq_id
        and first.p2p_seq_id == second.p2p_seq_id
        and kind_of(first.profiling_name).is_classic
    )


def lacks_watchdog(record: Record) -> bool:
    """As with TORCH_NCCL_BLOCKING_WAIT=1. Events are reused, so old calls can look unfinished."""
    statuses = record.pg_status.values()
    return bool(statuses) and all(status.last_enqueued_collective < 0 for status in statuses)


def drop_earlier_groups(record: Record) -> None:
    """After destroy_process_group, new groups take the old names and count from the start."""
    newest = {entry.process_group[0]: entry.pg_id for entry in record.entries}
    record.entries = [e for e in record.entries if e.pg_id == newest[e.process_group[0]]]


def correct_states(record: Record) -> None:
    """Where classic NCCL's `state` is not the truth."""
    entries = record.entries
    if not entries or not kind_of(entries[-1].profiling_name).is_classic:
        return
    last, only_unfinished = entries[-1], not any(map(is_finished, entries))
    if lacks_watchdog(record):
        for entry in entries[:-_PENDING_KEPT]:
            entry.state = "completed"
    elif not last.retired and _is_not_yet_queued(last, record.pg_status.get(last.pg_id)):
        last.state = "scheduled"
    _name_lone_batches(entries)
    _correct_batches(entries, record.pg_status)
    if only_unfinished and not lacks_watchdog(record):
        # What is left of finished batches would pass for the rank's last calls.
        record.entries = [entry for entry in entries if not is_finished(entry)]


def _is_not_yet_queued(entry: Entry, status: Status | None) -> bool:
    """The host is then blocked inside the call, whose event reads as done as it is still unused."""
    if status is None:
        return False
    queued, is_transfer = status.last_enqueued_collective, kind_of(entry.profiling_name).is_transfer
    own = entry.p2p_seq_id if is_transfer else entry.collective_seq_id
    return queued == status.last_completed_collective or (queued != own and not _ends_batch(entry))


def _ends_batch(entry: Entry) -> bool:
    return entry.profiling_name.endswith("coalesced") and not entry.input_sizes


def _name_lone_batches(entries: Sequence[Entry]) -> None:
    """Of a batch of collectives, older versions record only the end, which then stands for it."""
    for index, entry in enumerate(entries):
        if _ends_batch(entry) and not (
            in_one_batch(entries[index - 1], entry) if index else is_finished(entry)
        ):
            entry.profiling_name = "nccl:batch"


def _correct_batches(entries: Sequence[Entry], statuses: dict[int, Status]) -> None:
    """The calls of a batch never complete. Only an entry that follows them does."""
    unfinished = [index for index, entry in enumerate(entries) if not is_finished(entry)]
    finished_left_out = len(unfinished) == len(entries)
    doubtful = []
    for index in reversed(unfinished):
        entry = entries[index]
        if _ends_batch(entry):
            continue
        following = entries[index + 1] if index + 1 < len(entries) else None
        if following and in_one_batch(entry, following):
            entry.state = following.state
        elif finished_left_out and (not following or following.record_id > entry.record_id + 1):
            if index and in_one_batch(entries[index - 1], entry):
                entry.state = "completed"
            elif kind_of(entry.profiling_name).is_transfer:
                doubtful.append(entry)  # stuck, or a finished batch of one
    stuck_groups = set()
    for entry in reversed(doubtful):
        status = statuses.get(entry.pg_id, Status())
        done = status.last_completed_collective
        is_next = done <= 0 or done in (entry.p2p_seq_id - 1, entry.collective_seq_id)
        is_past = done >= entry.p2p_seq_id or done > entry.collective_seq_id
        if is_next and done != status.last_enqueued_collective:
            stuck_groups.add(entry.pg_id)
        elif is_past and entry.pg_id not in stuck_groups:
            entry.state = "completed"


def worth_keeping(entries: Sequence[Entry]) -> list[Entry]:
    """The oldest unfinished calls and the newest finished ones, with at least one of each group."""
    kept: dict[int, Entry] = {}
    waiting = set()
    for index, entry in enumerate(entries):
        if not is_finished(entry) and not _ends_batch(entry):
            stream = entry.pg_id, kind_of(entry.profiling_name).is_transfer
            if len(kept) < _PENDING_KEPT or stream not in waiting:
                kept[index] = entry
            waiting.add(stream)
    later: Counter[int] = Counter()
    room = _FINISHED_KEPT
    for index in reversed(range(len(entries))):
        entry = entries[index]
        fits = room > 0 and later[entry.pg_id] < HISTORY and is_finished(entry)
        if (fits or entry.pg_id not in later) and not _ends_batch(entry):
            kept[index] = entry
            later[entry.pg_id] += 1
            room -= 1
    return [kept[index] for index in sorted(kept)]
