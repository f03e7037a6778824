from typing import NamedTuple


class LogOptions(NamedTuple):
    """Which log to read, and how."""

    path: str
    pattern: str | None = None  # None: recognise the trainer
    step_rank: int | None = None  # None: whichever rank is ahead
    # What the file held when the command started, since a job may write before the first poll.
    old_size: int | None = None  # None: whatever the first poll finds
    old_checksum: int = 0


LAST_RANK = -1  # as a `step_rank`: the highest rank that writes steps


class LogError(Exception):
    """The log or the pattern cannot be used. The message says why."""
