"""Removing the oldest incident and failure files, where the user has set a number or a size."""

import calendar
import contextlib
import json
import math
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from exporter.outputs.files import safe_name
from exporter.settings import Settings

_NAME = re.compile(r"(?:incident|failure)-([0-9]{8}T[0-9]{6})Z-([\w.-]+)-[0-9a-f]{6,}\.json")
_START = re.compile(rb'\{"version": 1, "run": ("(?:[^"\\]|\\.)*")')
_FLIGHT_RECORD = re.compile(r"rank_[0-9]+")
_SAME_HANG = 300  # seconds between the files that the nodes of one job write


class _Record(NamedTuple):
    time: int
    modified: int
    path: Path
    host: str
    flight_records: list[Path]
    size: int


def prune(settings: Settings, newest: Path) -> None:
    """`newest` has just been written. It stays, as do other nodes' files of the same hang."""
    if settings.keep_incidents is None and settings.keep_size is None:
        return
    records = sorted(_records(Path(settings.folder)), reverse=True)
    own = next((record for record in records if record.path == newest), None)

    def stays(record: _Record) -> bool:
        if own is None or record.path.parent != newest.parent:
            return False
        return record is own or (record.host != own.host and own.time - record.time < _SAME_HANG)

    size = 0
    for count, record in enumerate(sorted(records, key=stays, reverse=True), 1):
        size += record.size
        fits = count <= (settings.keep_incidents or count)
        if not (stays(record) or (fits and size <= (settings.keep_size or math.inf))):
            _remove(record)


def _records(folder: Path) -> Iterator[_Record]:
    for run_folder in _entries(folder):
        for path in _entries(run_folder) if _is_own(run_folder, stat.S_IFDIR) else ():
            # Other watchers prune the same folder meanwhile.
            with contextlib.suppress(OSError, ValueError):
                if (name := _NAME.fullmatch(path.name)) and _is_as_written(path):
                    moment = calendar.timegm(time.strptime(name[1], "%Y%m%dT%H%M%S"))
                    flight = _flight_records(path.with_suffix(".flight"))
                    size = sum(each.stat().st_size for each in (path, *flight))
                    yield _Record(moment, path.stat().st_mtime_ns, path, name[2], flight, size)


def _is_as_written(path: Path) -> bool:
    """Not somebody else's file, nor a link, nor a copy that the user has put in another folder."""
    if not _is_own(path, stat.S_IFREG):
        return False
    with path.open("rb") as file:
        start = _START.match(file.read(4096))
    return start is not None and safe_name(json.loads(start[1])) == path.parent.name


def _flight_records(folder: Path) -> list[Path]:
    paths = _entries(folder) if _is_own(folder, stat.S_IFDIR) else []
    return [p for p in paths if _FLIGHT_RECORD.fullmatch(p.name) and _is_own(p, stat.S_IFREG)]


def _is_own(path: Path, kind: int) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_IFMT(status.st_mode) == kind and status.st_uid == os.geteuid()


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _remove(record: _Record) -> None:
    for path in (*record.flight_records, record.path):
        path.unlink(missing_ok=True)
    for folder in (record.path.with_suffix(".flight"), record.path.parent):
        with contextlib.suppress(OSError):  # it holds something else
            folder.rmdir()
