"""Putting a world's snapshots and a dump together as the content of a file."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from exporter.diagnosis.blame import with_blame
from exporter.diagnosis.diagnose import Finding
from exporter.diagnosis.history import first_divergences
from exporter.diagnosis.stacks import all_stacks, site_frame
from exporter.diagnosis.summary import summarise, summarise_part
from exporter.diagnosis.waits import find
from exporter.model.snapshots import Incident, Operation, Rank
from exporter.watcher import threads
from exporter.watcher.incidents.stack_dumps import Dump
from exporter.watcher.sources import source_lines
from exporter.watcher.state.tracker import place
from exporter.watcher.state.world import World

RECENT_KEPT = 32  # of each group
_SOURCE_DEADLINE = 0.5


def add_history(world: World, ranks: Sequence[Rank]) -> None:
    """The last few operations, and those at which the ranks first differed, however long ago."""
    for rank in ranks:
        rank.recent = world.trackers[rank.rank].history()
    telling = {(found.group, found.seq) for found in first_divergences(ranks)}
    telling |= {
        (wait.group, wait.seq) for rank in ranks for wait in rank.waits if wait.is_collective
    }
    for rank in ranks:
        later: Counter[str] = Counter()
        kept = []
        for operation in reversed(rank.recent):
            later[operation.group] += 1
            if operation.error or (operation.group, operation.seq) in telling:
                kept.append(operation)
            elif later[operation.group] <= RECENT_KEPT:
                kept.append(_with_site_only(operation))
        rank.recent = tuple(reversed(kept))


def add_stacks(ranks: Sequence[Rank], dump: Dump, finding: Finding | None) -> list[Rank]:
    trackers = {tracker.number: tracker for tracker in dump.trackers}
    ranks = [replace(rank) for rank in ranks]
    for rank in ranks:
        if tracker := trackers.get(rank.rank):
            stacks = dump.stacks[tracker]
            tracker.training.fill(rank, stacks.threads, stacks.children)
        differing = finding.position if finding and finding.cause == "mismatch" else None
        place(rank, differing and (find(rank.pending, differing) or find(rank.recent, differing)))
    return ranks


def record(
    ranks: Sequence[Rank], finding: Finding | None, trace_id: str, notes: Sequence[str] = ()
) -> Incident:
    """An incident or, without a finding, a dump."""
    now, first = time.time(), ranks[0]
    stuck = [rank for rank in ranks if rank.state not in ("running", "finished")]
    incident = Incident(
        run=first.run,
        world=first.world,
        attempt=first.attempt,
        cause=finding.cause if finding else None,
        culprits=finding.culprits if finding else (),
        summary=summarise(finding, ranks) if finding else summarise_part(stuck),
        started_at=now - min((rank.stalled for rank in stuck), default=0.0),
        detected_at=now,
        trace_id=trace_id,
        notes=tuple(notes),
        ranks=tuple(ranks),
    )
    return with_blame(incident)


def with_source(incident: Incident, world: World) -> Incident:
    frames = {frame for rank in incident.ranks for stack in all_stacks(rank) for frame in stack}
    source = threads.within(_SOURCE_DEADLINE, lambda: source_lines.read(frames, world.began_at))
    return replace(incident, source=source or incident.source)


def _with_site_only(operation: Operation) -> Operation:
    frame = site_frame(operation.stack)
    return replace(operation, stack=(frame,) if frame else ())
