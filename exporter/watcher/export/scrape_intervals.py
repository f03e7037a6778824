"""How often the slowest reader of /metrics comes back."""

import math
from collections.abc import Mapping
from typing import NamedTuple

_REMEMBERED_FOR = 300.0  # Prometheus cannot use a target that it reads more rarely
_DEFAULT_INTERVAL = 60.0  # Prometheus's
_MOST_READERS = 256


class Reader(NamedTuple):
    """All that tells the clients of /metrics apart."""

    address: str
    agent: str
    scrape_timeout: str  # sent by Prometheus, vmagent and the Collector, but not by curl

    @classmethod
    def of(cls, request: Mapping[str, str]) -> "Reader":
        names = ("REMOTE_ADDR", "HTTP_USER_AGENT", "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS")
        return cls(*(request.get(name, "")[:200] for name in names))


class ScrapeIntervals:
    """Times each reader by itself, so that a second one never shortens the first one's interval."""

    def __init__(self) -> None:
        self._last: dict[Reader, tuple[float, bool]] = {}  # when, and whether for the first time
        self._gaps: dict[int, float] = {}  # when a gap of so many seconds last ended

    def note(self, reader: Reader, now: float) -> None:
        before, _ = self._last.pop(reader, (-math.inf, True))
        is_new = now - before > _REMEMBERED_FOR
        if not is_new:
            self._gaps[round(now - before)] = now
        self._last[reader] = now, is_new
        if len(self._last) > _MOST_READERS:
            del self._last[next(iter(self._last))]

    def longest(self, now: float) -> float | None:
        """None if nobody reads. Another thread may call `note` meanwhile."""
        seen = [(float(gap), at) for gap, at in self._gaps.copy().items()]
        for reader, (at, is_new) in self._last.copy().items():
            seen.append((_DEFAULT_INTERVAL if is_new and reader.scrape_timeout else 0.0, at))
        return max((gap for gap, at in seen if now - at <= _REMEMBERED_FOR), default=None)
