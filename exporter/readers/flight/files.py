"""Finds torch's dumps by their content, and tells from a file's name which rank it is of."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from exporter.ranges import MAX_RANKS

_HEAD_BYTES = 16 << 10
_KEYS = rb"(?:pg_config|pg_status|nccl_comm_state|collective_seq_id)"
_DUMP = re.compile(rb'\x80.*?%s|[\xef\xbb\xbf\xff\xfe\s]*\{.*?"%s"\s*:' % (_KEYS, _KEYS), re.DOTALL)
_RANKS = (re.compile(r"(.*rank[-_]?)([0-9]+)(.*)", re.I), re.compile(r"(.*?)([0-9]+)([^0-9]*)"))
_BESIDE_OUR_INCIDENT = ".flight"


class Name(NamedTuple):
    """A file's name, split at the rank's number."""

    series: tuple[str, str, str]  # the folder, and what stands before and after the number
    rank: int


def readings(path: str) -> Iterator[Name]:
    """The likeliest first. There are several, since a prefix can end in digits such as a job id."""
    folder, name = os.path.split(path)
    for match in filter(None, (pattern.fullmatch(name) for pattern in _RANKS)):
        for start in range(match.start(2), match.end(2)):
            if (rank := int(name[start : match.end(2)])) < MAX_RANKS:
                yield Name((folder, name[:start], match[3]), rank)


def is_dump(path: str) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return bool(_DUMP.match(file.read(_HEAD_BYTES).replace(b"\0", b"")))
    except OSError:
        return False


def numbered(paths: Sequence[str]) -> list[str]:
    """The files that are named, and those in the folders that have a number in their name."""
    found = {}
    for path in map(os.path.expanduser, paths):
        for name in filter(_patterns, _walk(path)) if os.path.isdir(path) else [path]:
            found[os.path.realpath(name)] = name
    return list(found.values())


def dumps_among(paths: Sequence[str]) -> list[str]:
    """A file that is named as the dumps are counts as one, since it may be empty or cut off."""
    dumps = set(filter(is_dump, paths))
    patterns = {pattern for path in dumps for pattern in _patterns(path)}
    return [path for path in paths if path in dumps or patterns & _patterns(path)]


def _patterns(path: str) -> set[tuple[str, str]]:
    return {name.series[1:] for name in readings(path)}


def _walk(folder: str) -> Iterable[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.endswith(_BESIDE_OUR_INCIDENT))
        yield from (os.path.join(parent, name) for name in sorted(names))
