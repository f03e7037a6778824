"""Evidence that is slow to get or disturbs a rank, and so is taken only of a declared hang."""

import contextlib
import os
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from exporter import board
from exporter.model.snapshots import Thread
from exporter.outputs import files
from exporter.watcher import threads
from exporter.watcher.incidents.open_incident import OpenIncident
from exporter.watcher.sources import py_spy, torch_handlers
from exporter.watcher.state.tracker import Tracker

RECORDER_DEADLINE = 5.0
_INSIDE_DEADLINE = 2.0
_MOST_NATIVE = 2


def gather(hang: OpenIncident, trackers: Sequence[Tracker]) -> None:
    for thread in [threads.start(_save_flight_record, hang, each) for each in trackers]:
        thread.join(3 * RECORDER_DEADLINE)
    if any(tracker.pid == os.getpid() for tracker in trackers):
        return
    culprits = hang.incident.culprits
    suspects = [
        t for t in trackers if t.state != "stopped" and (t.number in culprits or not culprits)
    ]
    for tracker in suspects[:_MOST_NATIVE]:
        if not hang.over.is_set() and not tracker.gone:
            _add_native_frames(hang, tracker)


def _save_flight_record(hang: OpenIncident, tracker: Tracker) -> None:
    facts = tracker.reader.facts
    if facts.control is None or tracker.reader.cells[board.EXIT]:
        return
    dump = f"the flight recorder's dump of rank {tracker.number}"
    if tracker.state == "stopped":
        hang.amend(f"{dump} cannot be had while the rank is stopped")
        return
    try:
        with tracker.dump_timers.timing("flight_recorder"), tracker.working_for_us():
            record = _flight_record(tracker, facts.control)
        if record:
            hang.saved.wait(RECORDER_DEADLINE)
            path = hang.path.with_suffix(".flight") / f"rank_{tracker.number}"
            files.replace(path, _for_torchfrtrace(record))
    except TimeoutError:
        hang.amend(f"{dump} did not return within {RECORDER_DEADLINE:.0f} s")
    except OSError as error:
        hang.amend(f"{dump} failed: {error.strerror}")


def _flight_record(tracker: Tracker, descriptor: int) -> Any:
    def from_server(*handlers: str) -> Any:
        for handler in handlers:
            if handler.partition("?")[0] in tracker.reader.facts.handlers:
                with contextlib.suppress(ValueError):  # this torch has no such recorder
                    record = torch_handlers.ask(tracker.pid, descriptor, handler, RECORDER_DEADLINE)
                    if record.get("entries"):
                        return record
        return None

    # The last choice needs no GIL, but has only the unfinished entries.
    return (
        from_server("dump_nccl_trace_json")
        or _from_inside(tracker)
        or from_server("fr_trace_json?backend=nccl2", "fr_trace_json")
    )


def _from_inside(tracker: Tracker) -> Any:
    cells, deadline = tracker.reader.cells, time.monotonic() + _INSIDE_DEADLINE
    cells[board.FLIGHT_WANTED] += 1
    while cells[board.FLIGHT_GIVEN] < cells[board.FLIGHT_WANTED]:
        if time.monotonic() > deadline or tracker.gone:
            return None
        time.sleep(0.05)
    return tracker.reader.board.read(board.FLIGHT)


def _for_torchfrtrace(record: dict[str, Any]) -> bytes:
    """torch's own pickle dump needs the GIL, so we take JSON and give it the pickle's form."""
    for entry in record.setdefault("entries", []):
        entry.update(process_group=tuple(entry["process_group"]), frames=[])
    for status in record.get("pg_status", {}).values():
        status.update({name: int(value) for name, value in status.items()})
    return pickle.dumps(record, protocol=2)


def _add_native_frames(hang: OpenIncident, tracker: Tracker) -> None:
    tracker.paused_by_us = True
    try:
        with tracker.dump_timers.timing("py_spy_native"):
            found = py_spy.dump(tracker.pid, tracker.reader.roots, native=True)
    except py_spy.Unavailable:
        return  # the incident says so already
    except py_spy.DumpError as error:
        hang.amend(f"only Python frames of rank {tracker.number}: {error}")
        return
    finally:
        tracker.paused_by_us = False
    training = tracker.reader.cells[board.TRAINING_THREAD]
    for thread in [each for each in found if each.ident == training][:1]:
        native = Thread(f"{thread.name} with native frames", thread.stack, thread.ident)
        ranks = tuple(
            replace(rank, threads=(native, *rank.threads)) if rank.rank == tracker.number else rank
            for rank in hang.incident.ranks
        )
        hang.amend(ranks=ranks)
