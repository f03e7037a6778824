"""How one rank has ended, from its own last words, its wait status and the machine's counters."""

import math
import os
import re
import signal
import time
from dataclasses import replace

from exporter import board
from exporter.diagnosis.failure import is_from_a_peer
from exporter.diagnosis.origins import to_stack
from exporter.model.snapshots import End
from exporter.outputs import files
from exporter.watcher import threads
from exporter.watcher.sources import crash_trace, procfs
from exporter.watcher.sources.board_reader import Reader
from exporter.watcher.sources.exit_status import ExitStatus

_OOM_KILL_TAKES = 15.0  # to free a large process
_OF_TIMEOUT = 0.9
_LOG_TAIL, _LOG_DEADLINE = 1 << 17, 0.3
_WORKER_STOPPED = re.compile(r"is killed by signal: (Terminated|Interrupt|Hangup)")


class Ending:
    """Follows one rank to its end."""

    def __init__(self, reader: Reader, process: procfs.Process) -> None:
        self._reader = reader
        self.status = ExitStatus(process)
        self._gone_at: float | None = None
        self._death: End | None = None
        self._died_at = 0.0
        self._oom_killed_at = -math.inf

    def disconnected(self) -> None:
        """At once, and not at the next tick: the status may be there only for a moment."""
        self._gone_at = time.time()
        self.status.read()

    def note_oom_kill(self) -> None:
        """The kernel counts it before it sends the signal, and does not say whom it hit."""
        if self._death is None:
            self._oom_killed_at = time.monotonic()

    def died(self, stderr: int | None) -> None:
        self._reader.refresh()
        self._death, self._died_at = self._from_status(stderr), time.monotonic()

    def end(self) -> End | None:
        """A rank that lives has one only while it handles an error."""
        death, told, cells = self._death, self._from_error(), self._reader.cells
        if death is None:
            return told
        was_killed = death.how == "vanished" or death.detail == "SIGKILL"
        if was_killed and self._died_at - self._oom_killed_at < _OOM_KILL_TAKES:
            death = replace(death, how="oom", detail="")
        elif was_killed and self._reader.facts.ray_role:  # as Ray ends every actor
            death = End("stopped", at=death.at)
        elif death.how in ("exit", "clean"):
            death = replace(death, may_be_stop=bool(cells[board.HANDLES_SIGTERM]))
        if told and told.how == "exit" and death.how == "clean":  # its SystemExit was caught
            return death
        if told and (told.is_fatal or death.how not in ("signal", "oom", "exit")):
            is_fatal = told.is_fatal and (death.how != "clean" or told.how == "stopped")
            # A launcher stops the others only after a death, and a cancel comes before any.
            at = death.at if told.in_consequence else told.at
            death = replace(told, at=at, is_fatal=is_fatal, may_be_stop=death.may_be_stop)
        if death.how == "exit" and cells[board.FAILURES]:
            death = replace(death, in_consequence=True)
        return death

    def _from_error(self) -> End | None:
        reader, error = self._reader, self._reader.facts.error
        if error is None or error.steps != reader.cells[board.STEPS] or not error.chain:
            return None
        root, is_fatal = error.chain[-1], error.stage != "handled"
        if root.how == "stopped" or _WORKER_STOPPED.search(root.text):
            return End("stopped", at=error.at)
        if is_from_a_peer(root.text) and not is_fatal:
            return None
        own = (e for e in error.chain if e.how == "exception" and not is_from_a_peer(e.text))
        shown = root if is_from_a_peer(root.text) else next(own, root)
        stack = reader.stack(shown.stack)
        return End(shown.how, shown.text, error.at, stack, is_fatal, is_from_a_peer(root.text))

    def _from_status(self, stderr: int | None) -> End:
        reader, at, status = self._reader, self._gone_at or time.time(), self.status.read()
        if status is not None and os.WIFEXITED(status):
            code = os.WEXITSTATUS(status)
            if code - 128 in board.STOP_SIGNALS:
                return End("stopped", at=at)
            return End("exit", str(code), at) if code else End("clean", at=at)
        number = None if status is None else os.WTERMSIG(status)
        if number in board.STOP_SIGNALS:
            return End("stopped", _name(number), at)
        crash = None if number == signal.SIGKILL else self._crash(stderr)
        if not (number := number or (crash and crash.signal)):
            has_exited = reader.cells[board.EXIT]
            is_told = has_exited and reader.facts.error and reader.facts.error.stage == "fatal"
            return End("exit" if is_told else "clean" if has_exited else "vanished", at=at)
        stack = to_stack(crash.frames if crash else (), reader.roots)
        by_watchdog = number == signal.SIGABRT and not stack and self._has_failed_call()
        return End("signal", _name(number), at, stack, in_consequence=by_watchdog)

    def _crash(self, stderr: int | None) -> crash_trace.Crash | None:
        """A job that has enabled faulthandler itself has the trace in its log."""
        shared, area = self._reader.board, board.CRASH
        if shared.memory[area.offset] or stderr is None:
            return crash_trace.parse(shared.memory[area.offset : sum(area)])
        tail = threads.within(_LOG_DEADLINE, lambda: files.tail(stderr, _LOG_TAIL))
        return crash_trace.parse(tail or b"", shared.cells[board.TRAINING_THREAD])

    def _has_failed_call(self) -> bool:
        timeouts = {group.name: group.timeout for group in self._reader.facts.groups}
        return any(
            call.error or call.age >= _OF_TIMEOUT * timeouts[call.group]
            for call, _ in self._reader.entries(board.FAILED)
        )


def _name(number: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return names.get(number, f"signal {number}")
