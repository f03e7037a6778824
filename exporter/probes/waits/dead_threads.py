"""Keeping the exceptions that end helper threads: the training thread may wait for one for ever."""

import threading
import time
from collections.abc import Callable
from typing import Any

from exporter.probes import frames
from exporter.probes.board_writer import BoardWriter, describe
from exporter.probes.torch_api import Patches

_KEPT = 3


def watch_threads(patches: Patches, writer: BoardWriter) -> None:
    def wrap(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def excepthook(args: Any) -> None:
            with writer.guard("threads that die"):
                if isinstance(args.exc_value, Exception):
                    dead = {
                        "name": getattr(args.thread, "name", "")[:100],
                        "exception": describe(args.exc_value),
                        "stack": writer.board.store(frames.raised_at(args.exc_value)),
                        "died_at": time.monotonic(),
                    }
                    earlier = writer.facts.get("dead_threads", [])
                    writer.publish(dead_threads=[*earlier, dead][-_KEPT:])
            original(args)

        return excepthook

    patches.wrap(threading, "excepthook", wrap)
