"""Having Python's faulthandler write the stack of a fatal signal to the board.

Its handler is C, and raises the signal again, so the exit status and the core file are the same.
"""

import faulthandler
import functools
import os
import signal
from typing import Any

from exporter import board
from exporter.probes.descriptor import Descriptor

_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_NOWHERE = 2**31 - 1  # no descriptor. `disable` would also remove handlers set after ours.
_enable, _is_enabled = faulthandler.enable, faulthandler.is_enabled
_is_ours = False


def send_to(descriptor: Descriptor) -> None:
    """Unless the job handles such signals itself: a JVM, for one, survives its segfaults."""
    global _is_ours
    if (number := descriptor.number) is None:
        return
    if not _is_ours:
        if _is_enabled() or _is_handled():
            return
        _is_ours = True
        faulthandler.enable, faulthandler.is_enabled = _enable_for_the_job, _is_enabled_by_the_job
    os.lseek(number, board.CRASH.offset, os.SEEK_SET)
    _enable(number, all_threads=False)  # reading other threads' stacks has crashed processes


def stop() -> None:
    """Before the descriptor's number can come to mean one of the job's files."""
    if _is_ours and _is_enabled():
        _enable(_NOWHERE, all_threads=False)


def _is_handled() -> bool:
    with open("/proc/self/status") as status:
        masks = [int(line.split()[1], 16) for line in status if line[:6] in ("SigCgt", "SigIgn")]
    return any(mask >> (number - 1) & 1 for mask in masks for number in _FATAL)


@functools.wraps(_enable)
def _enable_for_the_job(*args: Any, **kwargs: Any) -> None:
    global _is_ours
    _enable(*args, **kwargs)
    _is_ours = False


@functools.wraps(_is_enabled)
def _is_enabled_by_the_job() -> bool:
    return _is_enabled() and not _is_ours
