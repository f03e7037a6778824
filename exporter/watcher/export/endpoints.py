"""The watcher's two ways out to the user's monitoring: /metrics and OTLP."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from exporter.identity import host_name
from exporter.model.snapshots import Incident
from exporter.outputs import files, otlp_settings, prometheus
from exporter.outputs.metrics import Sample
from exporter.settings import Settings
from exporter.watcher.export import metrics_server

if TYPE_CHECKING:
    from exporter.watcher.export.otlp_pusher import Pusher

_SHORTEST_PAGE_DELAY, _LONGEST_PAGE_DELAY = 20.0, 200.0
_EVERY_ADDRESS = ("0.0.0.0", "::")


class Endpoints:
    def __init__(self, settings: Settings, key: str, collect: Callable[[], list[Sample]]) -> None:
        self._settings, self._key, self._collect = settings, key, collect
        self.server: metrics_server.MetricsServer | None = None
        self.pusher: Pusher | None = None
        self.warnings: list[str] = []
        self._otlp = otlp_settings.load(os.environ, self.warnings.append)
        self._scraped_at: float | None = None
        self._scrape_interval = 0.0
        self._fault = ""

    @property
    def fault(self) -> str:
        return self._fault or (self.pusher.fault if self.pusher else "")

    @property
    def ports(self) -> set[int]:
        """Traffic on these is ours, even when we run inside a rank."""
        ports = {target.port for target in (self._otlp.metrics, self._otlp.traces) if target}
        return ports | ({self.server.port} if self.server else set())

    def start(self, port_wait: float = 0) -> None:
        settings = self._settings
        host = settings.listen_host
        try:
            listener = metrics_server.listen(host, settings.prometheus_port, port_wait)
            self.server = metrics_server.MetricsServer(listener, self._render)
        except (OSError, UnicodeError) as error:
            self._fail(f"cannot serve /metrics on OTEL_EXPORTER_PROMETHEUS_HOST={host}: {error}")
        if self.server and settings.file_sd_dir:
            address = host_name() if host in _EVERY_ADDRESS else host
            try:
                files.save_target(settings.file_sd_dir, address, self.server.port)
            except OSError as error:
                self._fail(f"cannot write in HANG_EXPORTER_FILE_SD_DIR: {error}")
        if self._otlp.metrics or self._otlp.traces:
            from exporter.watcher.export.otlp_pusher import Pusher

            self.pusher = Pusher(self._otlp, self._key, self._collect)

    def send_span(self, dump: Incident) -> None:
        if self.pusher:
            self.pusher.send_dump(dump)

    def page_delay(self) -> float:
        """How long a hang must stay visible for a Prometheus to page; 0 if none reads us."""
        intervals = [self._otlp.interval] if self._otlp.metrics else []
        intervals += [] if self._scraped_at is None else [self._scrape_interval]
        if not intervals:
            return 2.0 if self._otlp.traces else 0.0
        return min(max(_SHORTEST_PAGE_DELAY, 3 * max(intervals) + 5), _LONGEST_PAGE_DELAY)

    def remove_target(self) -> None:
        if self.server and self._settings.file_sd_dir:
            with contextlib.suppress(OSError):
                files.target_file(self._settings.file_sd_dir, self.server.port).unlink()

    def stop_serving(self) -> None:
        self.remove_target()
        if self.server:
            self.server.close()
        self.server = None

    def close(self, seconds: float) -> None:
        self.stop_serving()
        if self.pusher:
            self.pusher.close(seconds)

    def _fail(self, reason: str) -> None:
        self._fault = reason
        self.warnings.append(reason)

    def _render(self) -> bytes:
        now = time.monotonic()
        if self._scraped_at is not None:
            self._scrape_interval = now - self._scraped_at
        self._scraped_at = now
        return prometheus.render(self._collect())
