"""Sets of ranks as short text: `0-6, 8-1023`, or `0-56/8` for every eighth."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

MAX_RANKS = 1 << 20
_PART = re.compile(r"(\d{1,7})(?:-(\d{1,7})(?:/([1-9]\d{0,6}))?)?")


def format_ranks(ranks: Iterable[int], *, compact: bool = False) -> str:
    """`compact` is for labels and files: it has strides and no spaces."""
    ordered, parts, start = sorted(set(ranks)), [], 0
    while start < len(ordered):
        stride = ordered[start + 1] - ordered[start] if start + 1 < len(ordered) else 1
        stride = stride if compact else 1
        end = start
        while end + 1 < len(ordered) and ordered[end + 1] - ordered[end] == stride:
            end += 1
        if stride == 1 and end > start:
            parts.append(f"{ordered[start]}-{ordered[end]}")
        elif end - start >= 3:
            parts.append(f"{ordered[start]}-{ordered[end]}/{stride}")
        else:
            parts.append(str(ordered[start]))
            end = start
        start = end + 1
    return ("," if compact else ", ").join(parts)


@lru_cache(maxsize=1 << 15)
def parse_ranks(text: str) -> tuple[int, ...]:
    return tuple(chain.from_iterable(_spans(text)))


def count_ranks(text: str) -> int:
    """Without the memory that listing them takes."""
    return sum(map(len, _spans(text)))


def _spans(text: str) -> Iterator[range]:
    count = 0
    for part in filter(None, text.replace(" ", "").split(",")):
        if not (match := _PART.fullmatch(part)):
            raise ValueError(f"{part[:40]!r} is not a rank or a range of ranks")
        span = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if (count := count + len(span)) > MAX_RANKS:
            raise ValueError(f"a set holds at most {MAX_RANKS} ranks")
        yield span
