"""What the rest of a Ray job means for one rank, which its own world cannot know."""

import math
from dataclasses import dataclass

from exporter.model.snapshots import Rank


@dataclass
class Standing:
    """As it is made, it changes nothing."""

    worked_at: float = -math.inf  # when those whom it waits for last did
    progressed_at: float = -math.inf
    note: str = ""  # about those
    bystander: bool = False
    is_driver: bool = False
    sees_all: bool = False  # for a driver: every process that it could wait for is on this node
    job_has_stepped: bool = False  # for a driver

    def set_clocks(self, rank: Rank, now: float) -> None:
        if self.is_driver and rank.waits_for:
            # Its threads, and the cluster if it has started one, always do a little.
            rank.state, rank.worker, rank.quiet = "idle", "", rank.stalled
        rank.quiet = round(min(rank.quiet, now - self.worked_at), 3)
        rank.stalled = round(min(rank.stalled, now - self.progressed_at), 3)
        rank.waits_for += self.note if rank.waits_for else ""

    def set_blame(self, rank: Rank) -> None:
        rank.bystander = self.bystander
        rank.can_stall &= not self.bystander
        if self.is_driver:  # to wait for others' work is its job, and worth no warning
            is_silent = rank.quiet >= (rank.warn_limit or rank.idle_limit)
            is_late = is_silent or rank.stalled >= rank.busy_limit
            rank.can_stall &= self.sees_all and bool(rank.waits_for) and is_late
