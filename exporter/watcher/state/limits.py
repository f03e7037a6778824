"""How long a rank may be idle or busy, as set and as learned from the job."""

from collections.abc import Iterable, Mapping

from exporter.model.snapshots import Rank
from exporter.settings import Settings

LEARNED_FACTOR = 3
TIMEOUT_SHARE, LONGEST_BUSY_LIMIT = 0.8, 1800.0
_MOST_SITES = 256
_ANYWHERE = "*"


class Limits:
    """The limits of one run, which rise with the pauses that it has come through."""

    def __init__(self) -> None:
        self.pauses: dict[str, float] = {}  # the longest at each site, and anywhere

    def learn(self, seconds: float, sites: Iterable[str], was_hang: bool) -> None:
        """A pause has ended, after so long with no work. A hang teaches only of its own site."""
        self.remember(dict.fromkeys(filter(None, sites) if was_hang else [_ANYWHERE], seconds))

    def remember(self, pauses: Mapping[str, float]) -> None:
        for site, seconds in pauses.items():
            if site in self.pauses or site == _ANYWHERE or len(self.pauses) < _MOST_SITES:
                self.pauses[site] = max(self.pauses.get(site, 0.0), seconds)

    def anywhere(self, settings: Settings) -> float:
        """The idle limit at a site with no history."""
        return max(settings.idle_limit, LEARNED_FACTOR * self.pauses.get(_ANYWHERE, 0.0))

    def apply(self, rank: Rank, settings: Settings, started: bool, phase_limit: float) -> None:
        if rank.phase:
            rank.idle_limit = rank.busy_limit = phase_limit
            return
        learned = max(self.anywhere(settings), LEARNED_FACTOR * self.pauses.get(rank.site, 0.0))
        rank.idle_limit = learned if started else settings.startup_limit
        timeouts = [rank.groups[op.group].timeout for op in rank.waits if op.group in rank.groups]
        by_timeout = min([LONGEST_BUSY_LIMIT, *(TIMEOUT_SHARE * each for each in timeouts)])
        rank.busy_limit = settings.busy_limit or by_timeout
        if settings.busy_limit is None and not timeouts:  # no timeout is running out
            rank.busy_limit = max(rank.busy_limit, rank.idle_limit)
        if rank.waits_for:
            rank.warn_limit = rank.idle_limit
            rank.idle_limit = max(rank.idle_limit, min(settings.remote_limit, rank.busy_limit))
