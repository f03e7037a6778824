"""Verdicts and stacks for a terminal or a job's log."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from exporter.diagnosis.history import first_divergences
from exporter.diagnosis.stacks import (
    SharedStack,
    merge,
    merge_stacks,
    recently_dead,
    site_frame,
    telling_stack,
)
from exporter.diagnosis.summary import name_operation, name_ranks, name_stall, name_state
from exporter.diagnosis.waits import front
from exporter.model.snapshots import Frame, Incident, Operation, Rank, Stack

PREFIX = "[hang-exporter]"
SHORT_FRAMES, FULL_FRAMES = 8, 40
SHORT_STACKS, FULL_STACKS = 3, 50


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, line breaks included."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def for_job_log(lines: Iterable[str]) -> str:
    return "".join(f"{PREFIX} {printable(line)}".rstrip() + "\n" for line in lines)


def stack_lines(stack: Stack, most: int = FULL_FRAMES) -> list[str]:
    """In the form of PyTorch's watchdog. A long stack loses its middle, but never its site."""
    site = site_frame(stack)
    head = (most + 1) // 2
    kept = {*range(head), *range(len(stack) - most + head, len(stack))}
    kept |= {stack.index(site)} if site else set()
    lines: list[str] = []
    previous = -1
    for depth, frame in enumerate(stack):
        if depth in kept:
            if skipped := depth - previous - 1:
                lines.append(f"… {skipped} frame{'s' * (skipped > 1)} left out")
            lines.append(_frame_line(depth, frame))
            previous = depth
    return lines


def verdict_lines(incident: Incident) -> Iterator[str]:
    """The short verdict that goes into the job's log."""
    yield _headline(incident)
    blamed = set(incident.culprits)
    culprits = [r for r in incident.ranks if r.rank in blamed and not r.waits]
    stacks = merge((rank.rank, telling_stack(rank)) for rank in culprits)
    yield from _shared_stacks(stacks, SHORT_FRAMES, SHORT_STACKS)
    yield from _dead_threads(culprits, SHORT_FRAMES, SHORT_STACKS)
    waits = ((rank.rank, op) for rank in incident.ranks for op in rank.waits[:1])
    yield from _call_stacks(waits, "issued", SHORT_FRAMES, SHORT_STACKS)
    yield from _divergences(incident.ranks, skip_current=True)
    yield from (f"Note: {note}" for note in incident.notes)


def failure_lines(failures: Iterable[tuple[int, Operation]]) -> Iterator[str]:
    return _call_stacks(failures, "failed in", 2 * SHORT_FRAMES, SHORT_STACKS)


def dump_lines(ranks: Sequence[Rank]) -> Iterator[str]:
    return _shared_stacks(merge_stacks(ranks), FULL_FRAMES, FULL_STACKS)


def periodic_lines(dump: Incident) -> Iterator[str]:
    yield f"{_headline(dump)} ({moment(dump.detected_at)})"
    yield from dump_lines(dump.ranks)
    yield from (f"Note: {note}" for note in dump.notes)


def rank_table(ranks: Sequence[Rank], most: int = 64, processes: bool = False) -> list[str]:
    """One row a rank or, beyond `most` ranks, one row for those that look alike."""
    rows: dict[tuple[object, ...], list[Rank]] = defaultdict(list)
    for rank in sorted(ranks, key=lambda rank: rank.rank):
        rows[(rank.rank,) if len(ranks) <= most else (name_state(rank), _doing(rank))].append(rank)
    shown = list(rows.values()) if len(ranks) <= most else sorted(rows.values(), key=len)[:most]
    table: list[tuple[str, ...]] = [("RANK", "HOST", "STATE", "STEP", "NO PROGRESS", "WHERE")]
    for same in shown:
        hosts, first = {rank.host for rank in same}, same[0]
        table.append((
            name_ranks(rank.rank for rank in same).partition(" ")[2],
            printable(first.host) if len(hosts) == 1 else f"{len(hosts)} hosts",
            name_state(first),
            str(min(rank.step for rank in same)) if first.source == "live" else "",
            name_stall(same),
            _doing(first),
        ))  # fmt: skip
    if processes and any(rank.pid for rank in ranks):
        cells = [(str(same[0].pid), printable(os.path.basename(same[0].script))) for same in shown]
        for row, process in enumerate([("PID", "SCRIPT"), *cells]):
            table[row] = (*table[row][:-1], *process, table[row][-1])
    if ranks and all(rank.source != "live" for rank in ranks):  # no host or step is known
        table = list(zip(*(c for c in zip(*table, strict=True) if any(c[1:])), strict=True))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return lines + [f"… and {len(rows) - len(shown)} more rows"] * (len(rows) > len(shown))


def full_report(incident: Incident) -> str:
    ranks = incident.ranks
    times = [f"{'Detected' if incident.cause else 'Taken'} {moment(incident.detected_at)}"]
    if incident.resolved_at:
        times.append(f"resolved {moment(incident.resolved_at)}")
    waits = [
        (rank.rank, op)
        for rank in ranks
        for op in (rank.waits if rank.source == "live" else front(rank))
    ]
    last_calls = [
        (rank.rank, op)
        for rank in ranks
        if rank.source == "recorder" and not rank.waits and rank.rank in incident.culprits
        for op in rank.recent[-1:]
    ]
    failures = [(rank.rank, op) for rank in ranks for op in rank.recent if op.error]
    sections: list[Iterable[str]] = [
        [_headline(incident), ", ".join(times), *(f"Note: {note}" for note in incident.notes)],
        rank_table(ranks),
        _call_stacks(waits, "issued", FULL_FRAMES, FULL_STACKS),
        failure_lines(failures),
        _call_stacks(last_calls, "last issued", FULL_FRAMES, FULL_STACKS),
        _divergences(ranks, skip_current=False),
        _dead_threads(ranks, FULL_FRAMES, FULL_STACKS),
        dump_lines(ranks),
    ]
    blocks = ("\n".join(map(printable, section)) for section in sections)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _headline(incident: Incident) -> str:
    if incident.cause is None and any(rank.source != "live" for rank in incident.ranks):
        return f"No verdict on {incident.run}: {incident.summary}"
    if incident.cause is None:
        return f"Stacks of {incident.run}" + (f": {incident.summary}" if incident.summary else "")
    return f"HANG ({incident.cause}) in {incident.run}: {incident.summary}"


def moment(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(unix_time, 0), 1e11)))


def _doing(rank: Rank) -> str:
    parts = [f"phase {rank.phase}" if rank.phase else ""]
    parts += [name_operation(operation) for operation in rank.waits[:1]]
    parts.append(f"waiting for {rank.waits_for}" if rank.waits_for else "")
    parts.append(f"at {rank.site.rpartition('/')[2]}" if rank.site else "")
    return " ".join(filter(None, parts))


def _frame_line(depth: int, frame: Frame) -> str:
    return f"#{depth} {frame.function} from {frame.site if frame.line else frame.file}"


def _shared_stacks(stacks: Sequence[SharedStack], frames: int, most: int) -> Iterator[str]:
    for shared in stacks[:most]:
        yield f"Stack of {name_ranks(shared.ranks)}{shared.thread and ', ' + shared.thread}:"
        yield from (f"  {line}" for line in stack_lines(shared.stack, frames))
    if len(stacks) > most:
        yield f"… and {len(stacks) - most} more stacks"


def _dead_threads(ranks: Sequence[Rank], frames: int, most: int) -> Iterator[str]:
    for number, dead in [(r.rank, dead) for r in ranks if (dead := recently_dead(r))][:most]:
        yield f"Thread {dead.name} of rank {number} died of {dead.exception}:"
        yield from (f"  {line}" for line in stack_lines(dead.stack, frames))


def _call_stacks(
    operations: Iterable[tuple[int, Operation]], verb: str, frames: int, most: int
) -> Iterator[str]:
    sharing: dict[tuple[str, str, Stack], list[tuple[int, Operation]]] = defaultdict(list)
    for rank, op in operations:
        sharing[name_operation(op, detailed=True), op.exception, op.stack].append((rank, op))
    ordered = sorted(sharing.items(), key=lambda item: len(item[1]))
    for (name, exception, stack), same in ordered[:most]:
        who = name_ranks({rank for rank, _ in same}).capitalize()
        yield f"{who} {verb} {name}{' from:' if stack else ''}"
        yield from (f"  {line}" for line in stack_lines(stack, frames))
        if exception:
            yield f"  while handling {exception}"
        if error := same[0][1].error:
            yield f"  error: {error}"
    if len(ordered) > most:
        yield f"… and {len(ordered) - most} more calls"


def _divergences(ranks: Sequence[Rank], *, skip_current: bool) -> Iterator[str]:
    current = {(op.group, op.seq) for rank in ranks for op in rank.waits}
    for found in first_divergences(ranks):
        if skip_current and (found.group, found.seq) in current:
            continue
        how = "called from different lines" if found.only_sites else "differed"
        yield f"The ranks first {how} at collective #{found.seq} of {found.group}:"
        for side in found.sides[:SHORT_STACKS]:
            frame = site_frame(side.operation.stack)
            place = f" at {frame.site}" if frame else ""
            yield f"  {name_ranks(side.ranks)}: {side.operation.signature}{place}"
