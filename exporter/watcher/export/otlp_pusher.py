"""Pushing over OTLP, on threads of its own and in bounded memory, whether or not anyone listens."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from exporter.model.snapshots import Incident
from exporter.outputs.metrics import Sample
from exporter.outputs.otlp_settings import OtlpSettings, Target
from exporter.watcher import threads

_RETRY_AFTER = 2.0
_KEPT = 16  # undelivered incidents, and as many other dumps


class Pusher:
    def __init__(self, settings: OtlpSettings, key: str, collect: Callable[[], list[Sample]]):
        self._settings, self._key, self._collect = settings, key, collect
        self._faults: dict[str, str] = {}
        self._final_samples: deque[list[Sample]] = deque(maxlen=_KEPT)
        # Apart, so that periodic dumps cannot crowd out an incident.
        self._incidents: deque[tuple[Incident, int]] = deque(maxlen=_KEPT)
        self._dumps: deque[tuple[Incident, int]] = deque(maxlen=_KEPT)
        self._push_now, self._send_now = threading.Event(), threading.Event()
        self._importing = threading.Lock()  # two threads importing one package can deadlock
        self._flushes: list[threading.Event] = []
        self._closing = False
        self._threads = [
            threads.start(self._guarded, signal, loop, target)
            for signal, loop, target in (
                ("metrics", self._push_metrics, settings.metrics),
                ("spans", self._send_spans, settings.traces),
            )
            if target
        ]

    @property
    def fault(self) -> str:
        return "; ".join(self._faults.copy().values())

    def push(self, final_samples: list[Sample] | None = None) -> None:
        """Now, rather than at the next interval. `final_samples` are of ranks that are gone."""
        if final_samples:
            self._final_samples.append(final_samples)
        self._push_now.set()

    def send_dump(self, dump: Incident) -> None:
        (self._incidents if dump.cause else self._dumps).append((dump, time.time_ns()))
        self._send_now.set()
        self._push_now.set()

    def flush(self, seconds: float) -> None:
        if self._settings.metrics:
            self._flushes.append(pushed := threading.Event())
            self._push_now.set()
            pushed.wait(seconds)

    def close(self, seconds: float) -> None:
        self._closing, deadline = True, time.monotonic() + seconds
        self._push_now.set()
        self._send_now.set()
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _guarded(self, signal: str, loop: Callable[[Target], None], target: Target) -> None:
        try:
            loop(target)
        except Exception as error:
            self._faults[signal] = f"cannot export {signal} over OTLP: {error!r}"

    def _export(self, signal: str, target: Target, exporter: Any, data: Any) -> bool:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("opentelemetry.exporter"):
                logging.getLogger(name).addFilter(_not_ours)
        try:
            delivered = bool(exporter.export(data).name == "SUCCESS")
        except OSError:
            delivered = False
        if delivered:
            self._faults.pop(signal, None)
        else:
            self._faults[signal] = f"cannot send {signal} to {target.host}:{target.port} over OTLP"
        return delivered

    def _push_metrics(self, target: Target) -> None:
        with self._importing:
            from exporter.outputs import otlp

            exporter, resource = otlp.metric_exporter(target), otlp.resource(self._key)
        start_ns, closing = time.time_ns(), False
        while not closing:
            self._push_now.clear()
            closing, due = self._closing, time.monotonic() + self._settings.interval
            flushes = [self._flushes.pop() for _ in range(len(self._flushes))]
            batches = [self._final_samples.popleft() for _ in range(len(self._final_samples))]
            for points in filter(None, [*batches, self._collect()]):
                self._export(
                    "metrics", target, exporter, otlp.metrics_data(points, resource, start_ns)
                )
            for pushed in flushes:
                pushed.set()
            if not self._closing:
                self._push_now.wait(due - time.monotonic())

    def _send_spans(self, target: Target) -> None:
        # Now, because a hang may come when Python is exiting and the SDK no longer loads.
        with self._importing:
            from exporter.outputs import otlp, spans

            exporter, maker = otlp.span_exporter(target), spans.SpanMaker(otlp.resource(self._key))
        while self._send_now.wait() and (self._incidents or self._dumps or not self._closing):
            self._send_now.clear()
            while waiting := self._incidents or self._dumps:
                dump, taken_ns = waiting.popleft()
                if not self._export("spans", target, exporter, maker.make(dump, taken_ns)):
                    if len(waiting) < _KEPT:
                        waiting.appendleft((dump, taken_ns))
                    time.sleep(_RETRY_AFTER)
            if self._closing:
                return


def _not_ours(record: logging.LogRecord) -> bool:
    """Inside a rank, our retries must not fill the job's log; the job's own still do."""
    return not (record.threadName or "").startswith(threads.THREAD_NAME)
