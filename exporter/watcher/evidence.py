"""Evidence that is slow to get or disturbs a rank, and so is taken only of a declared hang."""

import os
from collections.abc import Sequence
from dataclasses import replace

from exporter import board
from exporter.diagnosis.model import Thread
from exporter.outputs import files
from exporter.watcher import control, py_spy, threads
from exporter.watcher.case import Case
from exporter.watcher.tracker import Tracker

RECORDER_DEADLINE = 5.0
_MOST_NATIVE = 2


def gather(case: Case, trackers: Sequence[Tracker]) -> None:
    for thread in [threads.start(_save_flight_record, case, each) for each in trackers]:
        thread.join(3 * RECORDER_DEADLINE)
    if any(tracker.pid == os.getpid() for tracker in trackers):
        return
    culprits = case.incident.culprits
    suspects = [
        t for t in trackers if t.state != "stopped" and (t.number in culprits or not culprits)
    ]
    for tracker in suspects[:_MOST_NATIVE]:
        if not case.over.is_set() and not tracker.gone:
            _add_native_frames(case, tracker)


def _save_flight_record(case: Case, tracker: Tracker) -> None:
    facts = tracker.reader.facts
    if facts.control is None or tracker.reader.cells[board.EXIT]:
        return
    dump = f"the flight recorder's dump of rank {tracker.number}"
    if tracker.state == "stopped":
        case.amend(f"{dump} cannot be had while the rank is stopped")
        return
    try:
        with tracker.dump_timers.timing("flight_recorder"):
            record = control.flight_record(
                tracker.pid, facts.control, facts.handlers, RECORDER_DEADLINE
            )
        if record:
            case.saved.wait(RECORDER_DEADLINE)
            files.replace(case.path.with_suffix(".flight") / f"rank_{tracker.number}", record)
    except TimeoutError:
        case.amend(f"{dump} did not return within {RECORDER_DEADLINE:.0f} s")
    except OSError as error:
        case.amend(f"{dump} failed: {error.strerror}")


def _add_native_frames(case: Case, tracker: Tracker) -> None:
    tracker.paused_by_us = True
    try:
        with tracker.dump_timers.timing("py_spy_native"):
            found = py_spy.dump(tracker.pid, tracker.reader.roots, native=True)
    except py_spy.Unavailable:
        return  # the incident says so already
    except py_spy.DumpError as error:
        case.amend(f"only Python frames of rank {tracker.number}: {error}")
        return
    finally:
        tracker.paused_by_us = False
    training = tracker.reader.cells[board.TRAINING_THREAD]
    for thread in [each for each in found if each.ident == training][:1]:
        native = Thread(f"{thread.name} with native frames", thread.stack, thread.ident)
        ranks = tuple(
            replace(rank, threads=(native, *rank.threads)) if rank.rank == tracker.number else rank
            for rank in case.incident.ranks
        )
        case.amend(ranks=ranks)
