"""Publishing the error that a rank is ending of, as soon as it shows: cleaning up takes time."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

from exporter import board
from exporter.probes import frames
from exporter.probes.board_writer import BoardWriter, describe
from exporter.probes.torch_api import Patches

_LONGEST_CHAIN = 16
_FEATURE = "the exit"


class LastError:
    """Its `stage` is `handled`, `leaving` once the rank destroys its world, or `fatal`."""

    def __init__(self, writer: BoardWriter) -> None:
        self._writer = writer
        self._before_us = getattr(sys, "last_value", None)
        self._patches = Patches()
        self._lock = threading.RLock()
        self._looked = 0

    @property
    def uncaught(self) -> BaseException | None:
        error = getattr(sys, "last_value", None)
        return None if error is self._before_us else error

    def watch_exits(self) -> None:
        """Hydra and `mp.spawn` catch an exception and exit, so that it is never uncaught."""

        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def exit(*args: Any, **kwargs: Any) -> Any:
                with self._writer.guard(_FEATURE):
                    if ends_any_thread or threading.get_ident() == threading.main_thread().ident:
                        self._exiting(sys._getframe(1), *args[:1])
                return original(*args, **kwargs)

            ends_any_thread = original.__name__ == "_exit"
            return exit

        self._patches.wrap(sys, "exit", wrap)
        self._patches.wrap(os, "_exit", wrap)

    def close(self) -> None:
        self._patches.undo()

    def look(self) -> None:
        """From our own thread. Another thread or an exit handler may keep a crashed rank alive."""
        cells = self._writer.cells
        if (error := self.uncaught) and not threading.main_thread().is_alive():
            self.note("fatal", error)
        elif self._looked != cells[board.STACKS_GIVEN]:  # which happens only in a stall
            self._looked = cells[board.STACKS_GIVEN]
            handled: Any = sys._current_exceptions().get(cells[board.TRAINING_THREAD])
            self.note("handled", handled[1] if type(handled) is tuple else handled)  # before 3.12

    def note_leaving(self) -> None:
        if error := frames.handled_exception():
            self.note("leaving", error)

    def note(self, stage: str, error: BaseException | None, *first: dict[str, Any]) -> None:
        with self._lock:
            self._note(stage, error, *first)

    def _note(self, stage: str, error: BaseException | None, *first: dict[str, Any]) -> None:
        steps, known = self._writer.cells[board.STEPS], self._writer.facts.get("error")
        known = known if known and known["steps"] == steps else None
        if known and known["stage"] != "handled":  # what follows is most likely its echo
            if stage == "fatal" != known["stage"]:
                self._writer.publish(error=known | {"stage": stage})
            return
        chain = [*first, *filter(None, (_link(each, stage) for each in _chain(error)))]
        is_same = known and chain and known["chain"][-1]["text"] == chain[-1]["text"]
        if (is_same and stage == "handled") or not (chain or known):
            return
        links = [each | {"stack": self._writer.board.store(each["stack"])} for each in chain]
        at = known["at"] if known and is_same else time.time()
        note = {"stage": stage, "chain": links, "steps": steps, "at": at}
        self._writer.publish(error=note if chain else None)

    def note_exit(self, error: BaseException | None) -> None:
        self._writer.cells[board.HANDLES_SIGTERM] = callable(signal.getsignal(signal.SIGTERM))
        if error:
            self.note("fatal", error)

    def _exiting(self, caller: FrameType, code: object = None) -> None:
        self.note_exit(None)
        is_stop = _is_in_stop_handler(traceback.walk_stack(caller))
        if link := _exit_link(code, is_stop, frames.walk(caller)):
            self.note("fatal", frames.handled_exception(), link)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _link(error: BaseException, stage: str) -> dict[str, Any] | None:
    passed = traceback.walk_tb(None if stage == "handled" else error.__traceback__)
    is_stop = isinstance(error, KeyboardInterrupt) or _is_in_stop_handler(passed)
    if isinstance(error, SystemExit):
        return _exit_link(error.code, is_stop, frames.raised_at(error))
    if not (is_stop or isinstance(error, Exception)):
        return None
    how = "stopped" if is_stop else "exception"
    return {"how": how, "text": describe(error), "stack": frames.raised_at(error)}


def _exit_link(code: object, is_stop: bool, stack: object) -> dict[str, Any] | None:
    number = int(code) % 256 if isinstance(code, int) else int(code is not None)
    if is_stop or number - 128 in board.STOP_SIGNALS:
        return {"how": "stopped", "text": "", "stack": stack}
    return {"how": "exit", "text": str(number), "stack": stack} if number else None


def _is_in_stop_handler(passed: Iterable[tuple[FrameType, int]]) -> bool:
    """A handler may be wrapped or replaced by now, but is known by its two arguments."""
    return any(
        type(second) is FrameType and isinstance(number, int) and number in board.STOP_SIGNALS
        for frame, _ in passed
        for number, second in pairwise(frames.arguments(frame))
    )
