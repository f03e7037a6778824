"""The watcher's two ways out to the user's monitoring: /metrics and OTLP."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from exporter.identity import host_name
from exporter.outputs import files, otlp_settings
from exporter.outputs.metrics import Sample
from exporter.settings import Settings
from exporter.watcher import log, threads
from exporter.watcher.export import metrics_server
from exporter.watcher.export.otlp_pusher import Pusher
from exporter.watcher.faults import Faults

_SHORTEST_PAGE_DELAY, _LONGEST_PAGE_DELAY = 20.0, 200.0
_EVERY_ADDRESS = ("0.0.0.0", "::")
_RETRY_AFTER = 2.0


class Endpoints:
    """Starts and stops the metrics server and the pusher, as the settings ask."""

    def __init__(
        self, settings: Settings, key: str, collect: Callable[[], list[Sample]], faults: Faults
    ) -> None:
        self._settings, self._collect, self._faults = settings, collect, faults
        self.server: metrics_server.MetricsServer | None = None
        self.warnings: list[str] = []
        self._otlp = otlp_settings.load(os.environ, self.warnings.append)
        self.pusher = Pusher(self._otlp, key, collect, faults)
        self._stopped = threading.Event()

    @property
    def ports(self) -> set[int]:
        """Traffic on these is ours, even when we run inside a rank."""
        ports = {target.port for target in (self._otlp.metrics, self._otlp.traces) if target}
        return ports | ({self.server.port} if self.server else set())

    def start(self, port_wait: float = 0) -> None:
        if not self._try_to_serve(port_wait):
            threads.start(self._keep_trying)
        self.pusher.start()

    def page_delay(self) -> float:
        """How long a hang must stay visible for a Prometheus to page; 0 if none reads us."""
        intervals = [self._otlp.interval] if self._otlp.metrics else []
        server = self.server
        if server and (scraped := server.intervals.longest(time.monotonic())) is not None:
            intervals.append(scraped)
        if self._settings.file_sd_dir:  # Prometheus may not have found us yet
            intervals.append(0.0)
        if not intervals:
            return 2.0 if self._otlp.traces else 0.0
        return min(max(_SHORTEST_PAGE_DELAY, 3 * max(intervals) + 5), _LONGEST_PAGE_DELAY)

    def remove_target(self) -> None:
        if self.server and self._settings.file_sd_dir:
            with contextlib.suppress(OSError):
                files.target_file(self._settings.file_sd_dir, self.server.port).unlink()

    def stop_serving(self) -> None:
        self._stopped.set()
        self.remove_target()
        if self.server:
            self.server.close()
        self.server = None

    def _keep_trying(self) -> None:
        while not self._stopped.wait(_RETRY_AFTER) and not self._try_to_serve(0):
            pass

    def _try_to_serve(self, port_wait: float) -> bool:
        host, folder = self._settings.listen_host, self._settings.file_sd_dir
        with self._faults.guard(
            "export", f"serve /metrics on OTEL_EXPORTER_PROMETHEUS_HOST={host}"
        ):
            if not self.server:
                listener = metrics_server.listen(host, self._settings.prometheus_port, port_wait)
                self.server = metrics_server.MetricsServer(listener, self._collect, self._faults)
                log.info("serving /metrics on %s:%d", host, self.server.port)
        if self.server and folder:
            with self._faults.guard("export", "write in HANG_EXPORTER_FILE_SD_DIR"):
                address = host_name() if host in _EVERY_ADDRESS else host
                files.save_target(folder, address, self.server.port)
                return True
        return bool(self.server) and not folder
