"""How long a rank may be idle or busy, as set and as learned from the job."""

from collections.abc import Iterable

from exporter.model.snapshots import Rank
from exporter.settings import Settings

LEARNED_FACTOR = 3
TIMEOUT_SHARE, LONGEST_BUSY_LIMIT = 0.8, 1800.0
_MOST_SITES = 256


class Limits:
    def __init__(self) -> None:
        self._longest_pause = 0.0
        self._by_site: dict[str, float] = {}

    def learn(self, seconds: float, sites: Iterable[str], was_hang: bool) -> None:
        """A pause has ended in which no rank was busy. A hang teaches only about its own site."""
        if not was_hang:
            self._longest_pause = max(self._longest_pause, seconds)
        for site in filter(None, sites) if was_hang else ():
            if site in self._by_site or len(self._by_site) < _MOST_SITES:
                self._by_site[site] = max(self._by_site.get(site, 0.0), seconds)

    def anywhere(self, settings: Settings) -> float:
        """The idle limit at a site with no history."""
        return max(settings.idle_limit, LEARNED_FACTOR * self._longest_pause)

    def apply(self, rank: Rank, settings: Settings, started: bool, phase_limit: float) -> None:
        if rank.phase:
            rank.idle_limit = rank.busy_limit = phase_limit
            return
        learned = max(self.anywhere(settings), LEARNED_FACTOR * self._by_site.get(rank.site, 0.0))
        rank.idle_limit = learned if started else settings.startup_limit
        timeouts = [rank.groups[op.group].timeout for op in rank.waits if op.group in rank.groups]
        by_timeout = min([LONGEST_BUSY_LIMIT, *(TIMEOUT_SHARE * each for each in timeouts)])
        rank.busy_limit = settings.busy_limit or by_timeout
        if settings.busy_limit is None and not timeouts:  # no timeout is running out
            rank.busy_limit = max(rank.busy_limit, rank.idle_limit)
