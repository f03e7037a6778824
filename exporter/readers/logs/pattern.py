"""Steps by the user's own pattern."""

import math
import re

import regex

from exporter.readers.logs.lines import Line
from exporter.readers.logs.options import LogError
from exporter.readers.logs.track import Epochs, Track
from exporter.readers.logs.trainers import may_be_cut

TIME_LIMIT = 0.05  # seconds a line
MAX_LENGTH = 2000
_MAX_REPEATS = 100_000
_NUMBER = re.compile(r"(\d{1,15}|\d{1,3}(?:[,_ ']\d{3}){1,4})(?:\.0{1,2})?", re.ASCII)


def compile_pattern(text: str) -> "regex.Pattern[str]":
    if len(text) > MAX_LENGTH:
        raise LogError(f"it is longer than {MAX_LENGTH} characters")
    # Compiling unrolls counted repeats, and has no time limit.
    if math.prod(n for n in map(int, re.findall(r"\{(\d+)", text)) if n > 9) > _MAX_REPEATS:
        raise LogError("its {n} repeat counts are too large; use + or *")
    if not re.match(r"\s*\(\?[a-z]*x", text):  # no line holds a line break: it was only wrapped
        text = re.sub(r"\r?\n[ \t]*", "", text)
    try:
        pattern = regex.compile(text)
    except (regex.error, ValueError, KeyError, RecursionError) as error:
        raise LogError(f"it is not a regular expression: {error}") from None
    if "step" not in pattern.groupindex and (pattern.groupindex or pattern.groups != 3):
        named = ", ".join(pattern.groupindex)
        found = f"groups named {named}" if named else f"{pattern.groups} unnamed group(s)"
        raise LogError(
            rf"it has {found}; it needs a group named step, as in 'step (?P<step>\d+)', "
            "or exactly three unnamed groups (timestamp, step, total)"
        )
    return pattern


class PatternTrack(Track):
    """Steps from the lines that match `--step-pattern`."""

    def __init__(self, pattern: str, step_rank: int | None) -> None:
        super().__init__("--step-pattern", step_rank)
        self.source = " ".join(pattern.split())[:200]
        self.fault = ""  # of the last line that matched or timed out
        self.timeouts = 0
        self._pattern = compile_pattern(pattern)
        self._groups = dict(self._pattern.groupindex) or {"step": 2, "total": 3}
        self._epochs = Epochs()
        self._epoch_ended = False

    @property
    def finished(self) -> bool:
        return self._epoch_ended or super().finished

    def read(self, line: Line) -> bool:
        try:
            match = self._pattern.search(line.text, timeout=TIME_LIMIT)
            if not match and line.prefix:  # the pattern may spell the prefix out
                line = line._replace(text=line.prefix + line.text, writer=())
                match = self._pattern.search(line.text, timeout=TIME_LIMIT)
            return match is not None and self._read_match(match, line)
        except TimeoutError:
            self.timeouts += 1
            self.fault = (
                f"--step-pattern is too slow: it took over {TIME_LIMIT * 1000:.0f} ms on a line, "
                "which was skipped; avoid nested repeats such as (a+)+"
            )
        except LogError as error:
            self.fault = str(error)
        return False

    def _read_match(self, match: "regex.Match[str]", line: Line) -> bool:
        step, total, epoch = (self._number(match, name) for name in ("step", "total", "epoch"))
        if step is None:
            raise LogError("--step-pattern matches, but its step group is empty")
        end = max(match.end(self._groups.get(name, 1)) for name in ("step", "total"))
        if may_be_cut(self, line, end, step, total):
            return False
        self.fault = ""
        if epoch is not None:  # the total is then one epoch's, and any epoch may be the last
            self._epoch_ended = step == total
            step, total = self._epochs.step(epoch, step, total), None
        return self.move(step, total, line)

    def _number(self, match: "regex.Match[str]", name: str) -> int | None:
        text = (match[self._groups[name]] or "").strip() if name in self._groups else ""
        if number := _NUMBER.fullmatch(text):
            return int(re.sub(r"\D", "", number[1]))
        if text and name != "total":  # a total such as `?` is only unknown
            raise LogError(f"--step-pattern matches, but its {name} {text[:40]!r} is not a count")
        return None
