"""A job that is known only by its log: one rank, in a world of its own."""

import os
import threading
from collections.abc import Callable

from exporter import identity
from exporter.diagnosis.diagnose import Finding
from exporter.diagnosis.summary import name_seconds
from exporter.model.snapshots import JOB_ENDED, Rank
from exporter.readers.logs.follow import LogSteps
from exporter.readers.logs.options import LogOptions
from exporter.settings import Settings
from exporter.watcher import threads
from exporter.watcher.incidents import actions, records
from exporter.watcher.incidents.open_incident import OpenIncident
from exporter.watcher.incidents.reporter import Reporter
from exporter.watcher.sources import procfs
from exporter.watcher.state.limits import LEARNED_FACTOR
from exporter.watcher.state.tracker import RUNNING_FOR

_POLL = 0.5


class LoggedJob:
    """Turns a log's steps into a rank's snapshot, and opens an incident when they stop."""

    def __init__(
        self,
        options: LogOptions,
        settings: Settings,
        reporter: Reporter,
        job: procfs.Process | None,
        stderr: int | None = None,
    ) -> None:
        """`job` is the command of `hang-exporter run`, if the log is that command's."""
        self._options, self._settings, self._reporter, self.job = options, settings, reporter, job
        self.stderr = stderr
        self._log = LogSteps(options)
        self.run = settings.run or f"{identity.host_name()}:{options.path}"
        if job and not settings.run and identity.scheduler(os.environ):
            self.run = identity.run_name(os.environ, None, job.pid)
        self.superseded = False  # the job's ranks are watched, which tells more
        self.hang: OpenIncident | None = None
        # Taken only with the clock: a first step beside the start-up's idle time would be a hang.
        self._reading = self._log.reading
        self._progress_at: float | None = None
        self._longest_pause = 0.0
        self._stopped = threading.Event()
        threads.start(self._follow)

    def close(self) -> None:
        self._stopped.set()
        if self.hang:
            self.hang.close(JOB_ENDED if self.job else "the log is no longer followed")

    def update(self, now: float, page_delay: Callable[[], float]) -> None:
        before, log = self._reading, self._log.reading
        self._reading = log
        if log.fault:
            self._reporter.say_once(self.stderr, log.fault, f"{self._options.path}: {log.fault}")
        if self._progress_at is None or log.progress != before.progress:
            if self.hang:
                self.hang.say(f"The log of {self.run} moves again")
                self.hang.close("the hang ended by itself")
            elif self._progress_at is not None and before.steps:
                self._longest_pause = max(self._longest_pause, now - self._progress_at)
            self.hang, self._progress_at = None, now
            if self.job is None:  # it may have stood still since long before we came
                self._progress_at -= log.idle_for
        rank = self.snapshot(now)
        if self.hang is None and rank.can_stall and rank.quiet >= rank.idle_limit:
            self._open(rank, page_delay)

    def snapshot(self, now: float) -> Rank:
        log = self._reading
        stalled = round(now - (now if self._progress_at is None else self._progress_at), 3)
        limit = max(self._settings.idle_limit, LEARNED_FACTOR * self._longest_pause)
        idle = stalled >= RUNNING_FOR and not self.superseded
        # Under `run`, steps that the file held before are those of an earlier job.
        started = log.steps > 0 or (log.step is not None and self.job is None)
        return Rank(
            rank=0,
            run=self.run,
            world="log",
            host=identity.host_name(),
            scheduler=identity.scheduler(os.environ) if self.job else {},
            state="finished" if log.finished and started else "idle" if idle else "running",
            step=log.step or 0,
            steps=log.steps,
            step_backs=log.step_backs,
            stalled=stalled,
            quiet=stalled,
            idle_limit=limit,
            busy_limit=limit,
            can_stall=started and not log.finished and not self.superseded,
            site=self._options.path if idle else "",
            faults={"probes": log.fault} if log.fault else {},
        )

    def _open(self, rank: Rank, page_delay: Callable[[], float]) -> None:
        incident = records.record([rank], Finding("stalled", (0,), 0.0, True), "")
        total = f" of {self._reading.total}" if self._reading.total else ""
        incident.summary = (
            f"The log {self._options.path} has stood at step {rank.step}{total} for"
            f" {name_seconds(rank.stalled)}; its last step line is: {self._reading.last_line}"
        )
        fingerprint = os.urandom(4).hex()
        self.hang = OpenIncident(
            incident, fingerprint, self._settings, self._reporter, lambda: self.stderr
        )
        job = [self.job] if self.job else []
        self._reporter.tasks.append(threads.start(actions.act, self.hang, job, page_delay))

    def _follow(self) -> None:
        self._log.poll()
        while not self._stopped.wait(_POLL):
            self._log.poll()
        self._log.close()
