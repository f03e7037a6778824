"""Waits for something outside the job, and whether that something answers."""

from collections.abc import Mapping, Sequence

from exporter import board
from exporter.watcher.sources.syscalls import Blocked
from exporter.watcher.sources.tcp import Connection

_FOLLOWED_FOR = 10.0  # a connection, after a thread was last seen to wait on it
_MOST_NAMED = 2


class RemoteWaits:
    """What the training thread and its workers have waited for during one stall."""

    def __init__(self) -> None:
        self.target, self.seen_at = "", 0.0
        self.talks = False  # with a service, since the sample before
        self._connections: dict[int, tuple[Connection, float]] = {}
        self._closed_bytes: int | None = None
        self._was_in_io = False
        self._new_in_a_row = 0

    def note(self, target: str, now: float) -> None:
        self.target, self.seen_at = target, now

    def sample(
        self, now: float, threads: Sequence[Blocked], connections: Mapping[int, Connection],
        closed_bytes: int,
    ) -> None:  # fmt: skip
        """`closed_bytes` are those of all the connections that these threads have closed."""
        awaited = {inode for thread in threads for inode in thread.sockets if inode in connections}
        # A new connection at every look: they are being answered, too quickly for us to see.
        is_new = bool(awaited) and awaited.isdisjoint(self._connections)
        self._new_in_a_row = self._new_in_a_row + 1 if is_new else 0
        self.talks = self._new_in_a_row > 1 or self._closed_bytes not in (None, closed_bytes)
        self._closed_bytes = closed_bytes
        seen = {inode: at for inode, (_, at) in self._connections.items() if inode in connections}
        for inode in seen:
            before, after = self._connections[inode][0], connections[inode]
            moved = after.sent - before.sent, after.received - before.received
            self.talks |= board.is_conversation(*moved)
        self._connections = {
            inode: (connections[inode], at)
            for inode, at in (seen | dict.fromkeys(awaited, now)).items()
            if now - at < _FOLLOWED_FOR
        }
        in_io = [thread.file for thread in threads if thread.in_io]
        if in_io and self._was_in_io:
            self.note(f"I/O on {max(in_io)}" if max(in_io) else "uninterruptible I/O", now)
        elif peers := sorted({connections[inode].peer for inode in awaited}):
            more = f" and {len(peers) - _MOST_NAMED} more" * (len(peers) > _MOST_NAMED)
            self.note(f"a reply from {', '.join(peers[:_MOST_NAMED])}{more}", now)
        self._was_in_io = bool(in_io)
