"""Profiling two ranks side by side."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from exporter import board
from exporter.diagnosis.origins import Roots, to_stack
from exporter.diagnosis.profiles import Profile
from exporter.model.snapshots import Stack
from exporter.outputs import files
from exporter.watcher.sources import py_spy
from exporter.watcher.state.tracker import Tracker

LONGEST = 60  # seconds


class Recording(NamedTuple):
    """One rank's profile, as plain JSON values."""

    rank: int
    threads: list[int]  # the training thread, by the kernel's number and by Python's
    roots: list[str]
    speedscope: Any
    began: float
    ended: float

    def profile(self, without: Sequence[tuple[float, float]] = ()) -> Profile:
        """`without` are spans of time. py-spy gives its samples in order, evenly spaced."""
        frames = [(f["file"], f["line"], f["name"]) for f in self.speedscope["shared"]["frames"]]
        stacks: Counter[Stack] = Counter()
        for thread in filter(self.is_training, self.speedscope["profiles"]):
            apart = (self.ended - self.began) / max(len(thread["samples"]), 1)
            kept = (
                tuple(sample)
                for index, sample in enumerate(thread["samples"])
                if not any(start <= self.began + index * apart <= end for start, end in without)
            )
            for sample, count in Counter(kept).items():
                stacks[to_stack((frames[n] for n in reversed(sample)), Roots(*self.roots))] += count
        return stacks

    def is_training(self, thread: Any) -> bool:
        named = re.match(r"Thread (0x[0-9a-fA-F]+|\d+)", thread["name"])
        return named is not None and int(named[1], 0) in self.threads

    def save(self, folder: Path, stem: str) -> Path:
        path = folder / f"{stem}-rank{self.rank}.speedscope.json"
        files.replace(path, json.dumps(self.speedscope).encode())
        return path


def record(trackers: list[Tracker], all_ranks: set[int], seconds: int) -> list[Recording]:
    """Raises DumpError with the reason."""
    if os.getpid() in all_ranks:  # a rank must have no child that the job did not start
        raise py_spy.DumpError("the watcher runs inside a rank, where it does not start py-spy")
    with ThreadPoolExecutor(len(trackers)) as pool:
        return list(pool.map(lambda tracker: _record(tracker, seconds), trackers))


def _record(tracker: Tracker, seconds: int) -> Recording:
    cells, roots, began = tracker.reader.cells, list(tracker.reader.roots), time.monotonic()
    document = py_spy.record(tracker.pid, seconds)
    threads = [cells[board.TRAINING_TID], cells[board.TRAINING_THREAD]]
    recording = Recording(tracker.number, threads, roots, document, began, time.monotonic())
    document["name"] = f"rank {tracker.number}"
    document["profiles"].sort(key=lambda thread: not recording.is_training(thread))  # it opens
    return recording
