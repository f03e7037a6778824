"""What a thread is blocked on, from its system call. That takes the same right as a stack dump."""

import os
import re
import struct
from typing import NamedTuple

from exporter.watcher.sources import procfs

# How each call names what it waits for: its first argument is a descriptor, an epoll set or an
# array for poll(); or its second is a bit set for select() or a path.
_NUMBERS = {
    "x86_64": {
        "descriptor": (0, 1, 3, 5, 17, 18, 19, 20, 40, 42, 44, 45, 46, 47, 74, 75, 217),
        "epoll": (232, 281, 441), "poll": (7, 271), "select": (23, 270), "path": (257, 262, 332),
        "ioctl": (16,),
    },
    "aarch64": {
        "descriptor": (57, 61, 63, 64, 65, 66, 67, 68, 71, 80, 82, 83, 203, 206, 207, 211, 212),
        "epoll": (22, 441), "poll": (73,), "select": (72,), "path": (56, 79, 291), "ioctl": (29,),
    },
}.get(os.uname().machine, {})  # fmt: skip
_KINDS = {number: kind for kind, numbers in _NUMBERS.items() for number in numbers}
_MOST_DESCRIPTORS = 4096
_WAITING_FOR_FUSE = b"request_wait_answer"


class Blocked(NamedTuple):
    """Nothing in it is known to be set unless the thread could be read."""

    sockets: frozenset[int] = frozenset()  # their inodes
    in_io: bool = False  # which no signal interrupts
    file: str = ""


def blocked_on(pid: int, thread: int) -> Blocked:
    folder = f"/proc/{pid}/task/{thread}"
    words = procfs.read(f"{folder}/syscall").split()
    kind = _KINDS.get(int(words[0])) if len(words) > 3 else None
    first, second, third = (int(word, 16) for word in words[1:4]) if kind else (0, 0, 0)
    targets = [_target(pid, each) for each in _descriptors(pid, kind, first, second, third)]
    sockets = frozenset(filter(None, map(procfs.socket_inode, targets)))
    state = task.state if (task := procfs.process(pid, thread)) else ""
    # A thread that is stuck in a driver waits for its device, which is not outside the job.
    if kind != "ioctl" and (state == "D" or procfs.read(f"{folder}/wchan") == _WAITING_FOR_FUSE):
        if kind == "path":
            targets = [os.fsdecode(_memory(pid, second, 1024).partition(b"\0")[0])]
        return Blocked(sockets, True, targets[0] if kind in ("descriptor", "path") else "")
    return Blocked(sockets)


def _descriptors(pid: int, kind: str | None, first: int, second: int, third: int) -> list[int]:
    if kind == "descriptor":
        return [first]
    if kind == "epoll":
        return list(
            map(int, re.findall(rb"tfd: *(\d+)", procfs.read(f"/proc/{pid}/fdinfo/{first}")))
        )
    if kind == "poll":
        array = _memory(pid, first, 8 * min(second, _MOST_DESCRIPTORS))
        return [each for (each,) in struct.iter_unpack("i4x", array[: len(array) // 8 * 8])]
    if kind == "select":
        count = min(first, _MOST_DESCRIPTORS)
        sets = [_memory(pid, address, (count + 7) // 8) for address in (second, third) if address]
        return [n for each in sets for n in range(count) if int.from_bytes(each, "little") >> n & 1]
    return []


def _target(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return ""


def _memory(pid: int, address: int, size: int) -> bytes:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""
