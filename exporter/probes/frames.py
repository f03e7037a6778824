"""Stacks taken from inside the process. Only files, lines and names leave a frame."""

import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

from exporter import board
from exporter.board import Board

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_DEPTH = 200
_MAX_CACHED = 1024
_MAX_THREADS = 64
_STACK_LIFE = board.HEAP.size // 2  # bytes stored after a stack, before it is stored anew
THREAD_PREFIX = "hang-exporter"
handled_exception = getattr(sys, "exception", lambda: sys.exc_info()[1])  # new in Python 3.11


def place(frame: FrameType) -> tuple[str, int, str]:
    code = frame.f_code
    return code.co_filename, frame.f_lineno or 0, getattr(code, "co_qualname", code.co_name)


def walk(frame: FrameType | None) -> list[tuple[str, int, str]]:
    frames: list[tuple[str, int, str]] = []
    while frame is not None and len(frames) < _MAX_DEPTH:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            frames.append(place(frame))
        frame = frame.f_back
    return frames


def is_the_jobs_own(error: BaseException) -> bool:
    """Whether a signal handler of the job raised it, which can happen in the midst of our code."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code in codes:
            return True
        # One that is wrapped, or has put the old handler back, is known by its `frame` argument.
        is_ours = code.co_filename.startswith(_PACKAGE)
        if not is_ours and any(type(value) is FrameType for value in arguments(frame)):
            return True
    return False


def arguments(frame: FrameType) -> list[object]:
    """It makes the frame keep a copy of its variables, so it is not for one that runs on."""
    given = inspect.getargvalues(frame)
    rest = given.locals.get(given.varargs or "")
    return [*map(given.locals.get, given.args), *(rest if type(rest) is tuple else ())]


def raised_at(error: BaseException) -> list[tuple[str, int, str]]:
    entries = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return [(code.co_filename, line, code.co_name) for code, line in entries[::-1][:_MAX_DEPTH]]


def all_threads(frames: Mapping[int, FrameType], training_thread: int) -> list[dict[str, Any]]:
    known = {thread.ident: (thread.name, thread.native_id) for thread in threading.enumerate()}
    found: list[dict[str, Any]] = []
    for ident in sorted(frames, key=lambda ident: ident != training_thread):
        name, number = known.get(ident, ("", 0))
        if ident != threading.get_ident() and not name.startswith(THREAD_PREFIX):
            stack = walk(frames[ident]) if len(found) < _MAX_THREADS else []
            found.append({"ident": ident, "id": number, "name": name, "frames": stack})
    return found


class CallStacks:
    """Writes each distinct call-time stack to the board once."""

    def __init__(self, shared: Board) -> None:
        self._board = shared
        # By the instruction that each frame is at: the frames' code, and a place on the heap.
        self._known: dict[tuple[int, ...], list[tuple[list[CodeType], int]]] = {}
        self._count = 0

    def capture(self, caller: FrameType | None, thread: int) -> int:
        cells, behind = self._board.cells, None
        if thread != cells[board.TRAINING_THREAD] and is_native_thread():
            # Autograd's device threads issue collectives on behalf of a backward() call.
            behind = sys._current_frames().get(cells[board.TRAINING_THREAD])
        instructions, codes = [], []
        for frame in (caller, behind) if behind else (caller,):
            while frame is not None:
                instructions.append(frame.f_lasti)
                codes.append(frame.f_code)
                frame = frame.f_back
        key = tuple(instructions)
        for known, reference in self._known.get(key, ()):
            if known == codes and cells[board.HEAP_END] - reference < _STACK_LIFE:
                return reference
        self._count += 1
        if self._count % _MAX_CACHED == 0:
            self._known.clear()
        reference = self._board.store(walk(caller) + walk(behind))
        self._known.setdefault(key, []).insert(0, (codes, reference))
        return reference


def has_left(thread: int, issued_from: list[list[Any]]) -> bool:
    """Whether a thread has surely left the call that it issued from that stack."""
    frame = sys._current_frames().get(thread)
    if frame is None or not issued_from:  # a native thread in torch, or one that has ended
        return False
    lines = [[file, line] for file, line, _ in walk(frame)]
    return bool(lines) and issued_from[0][:2] not in lines


def is_native_thread() -> bool:
    # current_thread() would register a dummy thread for good.
    thread = getattr(threading, "_active", {}).get(threading.get_ident())
    return thread is None or type(thread).__name__ == "_DummyThread"
