"""The watcher's own log. The watchers of one host share a file, which is made when first needed."""

import contextlib
import logging
import os
from functools import partial
from pathlib import Path

from exporter.identity import host_name
from exporter.outputs import files
from exporter.outputs.text import printable
from exporter.settings import Settings
from exporter.watcher import log, threads

MOST_BYTES = 1 << 20  # then it becomes NAME.1, in place of the one before
_FORMAT = "%(asctime)s %(levelname)s [%(process)d] %(module)s: %(message)s"
# On a thread, since the folder may be on a file server that has stopped answering.
_writer = threads.TaskQueue()


def path(settings: Settings) -> Path:
    return Path(settings.folder, f"watcher-{files.safe_name(host_name())}.log")


def start(settings: Settings) -> None:
    log.handlers = [_Handler(path(settings))]
    log.setLevel(settings.log_level.upper())


def drain(seconds: float) -> None:
    _writer.drain(seconds)


def mute_libraries() -> None:
    """Inside a rank, keep what they log on our threads out of the job's log."""
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("opentelemetry", "urllib3", "grpc", "asyncio")):
            logging.getLogger(name).addFilter(_is_the_jobs)


def _is_the_jobs(record: logging.LogRecord) -> bool:
    return not (record.threadName or "").startswith(threads.THREAD_NAME)


class _Handler(logging.Handler):
    """RotatingFileHandler keeps its file open, so several processes cannot share one."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.setFormatter(logging.Formatter(_FORMAT))

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # there is nowhere left to say so
            lines = [f"{printable(line)}\n" for line in self.format(record).split("\n")]
            _writer.send(partial(self._append, "".join(lines)))

    def _append(self, text: str) -> None:
        with contextlib.suppress(OSError):
            files.make_folder(self._path.parent)
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(text.encode())
                full = file.tell() > MOST_BYTES
            if full:
                self._path.replace(f"{self._path}.1")
