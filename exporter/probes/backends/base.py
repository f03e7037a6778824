"""What the rest of the probes ask of a backend."""

from typing import Any, Protocol

from exporter.probes.call_log import Call


class Backend(Protocol):
    """Follows the calls that torch has taken until they end. Only two methods have no default."""

    on_device: bool = False  # whether a call returns once it is queued
    # torch's own backend, if plain calls should go straight to it: see `torch_api.direct_calls`.
    direct: Any = None

    def follow(self, call: Call, work: Any, is_async: bool) -> None:
        """Runs on the job's thread, for every call. `work` is None if torch returned none."""

    def poll(self) -> float:
        """Record what has ended, and return the seconds until it is worth looking again."""

    def start_batch(self) -> None:
        """The calls from here to `end_batch` are coalesced."""
        return

    def end_batch(self, work: Any) -> None:
        return

    def flight_record(self) -> Any:
        """Its flight recorder's content, if torch's control server cannot give all of that."""
        return None

    def timed_record(self) -> Any:
        """The same, if it has times on the device and is safe to read now."""
        return None
