"""torch's flight recorders, and the settings of its NCCL backends."""

import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from exporter.probes.torch_api.operations import op_named
from exporter.probes.torch_api.patches import native, torch

_BUFFER_SIZE, _DEPRECATED_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_ON_BY_DEFAULT_FROM = "2.11"


class Status(NamedTuple):
    """The backend's numbers for the last operations that classic NCCL's watchdog has seen."""

    started: int
    completed: int


class TimedEntry(NamedTuple):
    """An operation whose time on the device is known."""

    number: int
    group_name: str
    op: int
    seconds: float


def nccl_setting(name: str) -> bool:
    value = os.environ.get(f"TORCH_NCCL_{name}", os.environ.get(f"NCCL_{name}", ""))
    return value.lower() in ("1", "y", "yes", "t", "true")


def turn_recorder_on() -> None:
    """Before the first group is made, and unless the user has chosen a size, such as 0."""
    is_off = torch().distributed.is_nccl_available() and torch().__version__ < _ON_BY_DEFAULT_FROM
    if is_off and _DEPRECATED_BUFFER_SIZE not in os.environ:
        os.environ.setdefault(_BUFFER_SIZE, "2000")


def flight_record(*backend_name: str) -> Any:
    """Gloo's, or that of the named backend. Without stacks, whose symbolising has hung jobs."""
    dump = getattr(native(), "_dump_fr_trace_json", None)
    record = json.loads(dump(True, False, *backend_name)) if dump else {}
    return record if record.get("entries") else None


def classic_flight_record() -> Any:
    """This queries CUDA events."""
    return json.loads(native()._dump_nccl_trace_json(True))


def classic_status(backend: Any) -> Status | None:
    """None if the recorder is off. Without entries, the dump makes no CUDA call."""
    statuses = json.loads(native()._dump_nccl_trace_json(False)).get("pg_status", {})
    status = statuses.get(str(backend.uid))
    return status and Status(*(int(status[f"last_{name}_collective"]) for name in Status._fields))


def timed_entries(record: Any) -> Iterator[TimedEntry]:
    for entry in record.get("entries", ()) if record else ():
        op = op_named(entry["profiling_name"].partition(":")[2])
        if op is not None and "duration_ms" in entry:
            name, _ = entry["process_group"]
            yield TimedEntry(entry["record_id"], name, op, entry["duration_ms"] / 1000)
