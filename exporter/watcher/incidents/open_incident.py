"""One hang, from its verdict to its end: its file, what is printed, and what is done about it."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from exporter.model.snapshots import Incident
from exporter.outputs import files, retention, text
from exporter.settings import Settings
from exporter.watcher import log
from exporter.watcher.incidents.reporter import Reporter


class OpenIncident:
    """Prints a hang's verdict, and keeps its file up to date as evidence arrives."""

    def __init__(
        self,
        incident: Incident,
        fingerprint: str,
        settings: Settings,
        reporter: Reporter,
        stderr: Callable[[], int | None],
    ) -> None:
        """`fingerprint` is equal for any watcher of this hang, so a successor opens no second."""
        self.incident, self.settings = incident, settings
        self._reporter, self._stderr = reporter, stderr
        name = files.file_name("incident", incident.detected_at, fingerprint)
        self.path = files.run_folder(settings.folder, incident.run) / name
        self.inherited = False
        self.over = threading.Event()
        self._fingerprint = fingerprint
        self._lock = threading.Lock()
        self._in_spare_folder = False
        reporter.write(self._find_earlier).wait(0.2)
        self.saved = self.amend()
        log.info("opened %s: %s", self.path, incident.summary)
        if not self.inherited:
            self.say(*text.verdict_lines(incident), f"Incident file: {self.path}")

    def say(self, *lines: str) -> None:
        self._reporter.say(self._stderr(), lines)

    def amend(self, *notes: str, **changes: Any) -> threading.Event:
        with self._lock:
            notes = tuple(dict.fromkeys((*self.incident.notes, *notes)))
            self.incident = replace(self.incident, notes=notes, **changes)
        return self._reporter.write(self._save)

    def close(self, how: str) -> None:
        self.over.set()
        log.info("closed %s: %s", self.path, how)
        now = max(time.time(), self.incident.detected_at)
        self.amend(how, resolved_at=now)

    def remove_older(self) -> None:
        with self._reporter.faults.guard("files", "remove old incident files"):
            retention.prune(self.settings, self.path)

    def _save(self) -> None:
        try:
            files.save(self.path, self.incident)
        except OSError as error:
            if self._in_spare_folder:
                raise
            refused, self._in_spare_folder = self.path.parent, True
            self.path = files.spare_folder(self.incident.run) / self.path.name
            files.save(self.path, self.incident)
            self.say(f"Cannot write in {refused} ({error.strerror}). Incident file: {self.path}")
            raise

    def _find_earlier(self) -> None:
        for path in self.path.parent.glob(f"incident-*-{self._fingerprint}.json"):
            with contextlib.suppress(OSError, ValueError, KeyError), self._lock:
                earlier = json.loads(path.read_bytes())
                times = {name: earlier[name] for name in ("started_at", "detected_at")}
                self.path, self.inherited = path, True
                self.incident = replace(self.incident, **times)
