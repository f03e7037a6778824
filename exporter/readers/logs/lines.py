"""Cuts a log's text into clean lines of bounded length, each with the rank that wrote it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

KEPT = 8192  # of a longer line, this many characters from each end

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)|.?)")
# After it has drawn an inner bar, tqdm moves the cursor back up to the outer one.
_CURSOR_UP = re.compile(r"\] *(?:\x1b\[[\d;]*m *)?\x1b\[\d?A")
_PREFIX = re.compile(
    r" {0,6}(\d{1,6}):(?: |$)"  # srun --label
    r"|\[[A-Za-z_]{1,30}(\d{1,6})\]:"  # torchrun --tee
    r"|\[\d{1,6},(\d{1,6})\]<std(?:out|err)>:"  # mpirun --tag-output
)


class Line(NamedTuple):
    """A line of the log, or one redraw of a line."""

    text: str  # without escape codes and rank prefixes
    prefix: str = ""
    writer: tuple[int, ...] = ()  # the prefixes' numbers; the last is the rank
    nested: bool = False  # a bar drawn under another one
    closes: bool = False  # a redraw that a line feed ended, as a bar's last one is
    whole: bool = True


class Splitter:
    """Takes text in pieces of any size, and gives back its lines."""

    def __init__(self, words: Sequence[str] = (), mid_line: bool = False) -> None:
        """If there are `words`, a line with none of them may be left out, which is faster."""
        self._words = words or ("",)
        self._rest = ""
        self._skipping = mid_line
        self._redrawn = False
        self._origin: tuple[str, tuple[int, ...]] = ("", ())

    def feed(self, text: str) -> Iterator[Line]:
        """The lines that `text` completes. A carriage return ends a line too."""
        # A writer that keeps its offset in a truncated file leaves a hole of zeros.
        text = (self._rest + text.replace("\0", "")).replace("\r\n", "\n")
        *rows, rest = text.split("\n")
        wanted = {row for word in self._words if word in text for row in rows if word in row}
        rows[1:] = [row for row in rows[1:] if row in wanted]  # the first may end an earlier one
        for row in rows:
            if "\r" in row:
                *redraws, row = row.split("\r")
                yield from self._redraws(redraws)
            if row and not self._skipping:
                yield self._line(row, closes=self._redrawn)
            self._skipping = self._redrawn = False
            self._origin = ("", ())
        *redraws, rest = rest.split("\r")
        yield from self._redraws(redraws)
        self._rest = _shortened(rest)

    def unfinished(self) -> Line | None:
        """What follows the last line end. A bar's newest state is always there."""
        return self._line(self._rest, whole=False) if self._rest and not self._skipping else None

    def _redraws(self, pieces: list[str]) -> Iterator[Line]:
        for piece in pieces:
            if piece and not self._skipping:
                line = self._line(piece)
                self._origin = line.prefix, line.writer  # srun labels only what follows a line feed
                yield line
            self._skipping, self._redrawn = False, True

    def _line(self, text: str, closes: bool = False, whole: bool = True) -> Line:
        text, nested = _shortened(text), False
        if "\x1b" in text:
            nested = bool(_CURSOR_UP.search(text))
            text = _ESCAPE.sub("", text)
        writer: tuple[int, ...] = ()
        end = 0
        while len(writer) < 3 and (match := _PREFIX.match(text, end)):
            writer, end = (*writer, int(match[match.lastindex or 0])), match.end()
        prefix, writer = (text[:end], writer) if writer else self._origin
        return Line(text[end:], prefix, writer, nested, closes, whole)


def _shortened(text: str) -> str:
    if len(text) <= 2 * KEPT + 1:
        return text
    digits = "0123456789"  # half a number would read as another number
    return f"{text[:KEPT].rstrip(digits)}…{text[-KEPT:].lstrip(digits)}"
