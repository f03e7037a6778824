"""What each thread, child and socket of a rank uses while the job makes progress."""

from collections import deque
from collections.abc import Callable, Sequence

from exporter.watcher.sources.usage import OTHERS, Interval, Reading, Task, Used, total

_SHORTEST, _LONGEST, _SHARE_OF_AGE = 0.4, 10.0, 0.1  # of the time between two readings
_INTERVALS_KEPT = 30
_LEAST_HISTORY, _RECENT = 0.9, 2.0  # seconds
_ACTIVE_SHARE = 0.5  # of a task's mean rate


class Baseline:
    """Reads the rank often while the job is young, and seldom later."""

    def __init__(self) -> None:
        self._intervals: deque[Interval] = deque(maxlen=_INTERVALS_KEPT)
        self._latest: Interval | None = None  # it may reach past the last progress
        self._reading: Reading | None = None
        self._began = self._due = 0.0

    def on_progress(self, now: float, read: Callable[[], Reading]) -> None:
        if self._latest:
            self._intervals.append(self._latest)
            self._latest = None
        if now >= self._due:
            before, self._reading, self._began = self._reading, read(), self._began or now
            self._latest = self._reading.since(before) if before else None
            self._due = now + min(max(_SHARE_OF_AGE * (now - self._began), _SHORTEST), _LONGEST)

    @property
    def is_known(self) -> bool:
        return sum(each.seconds for each in self._intervals) >= _LEAST_HISTORY

    def usual(self) -> dict[Task, Used]:
        return usual_rates(self._intervals)


def usual_rates(intervals: Sequence[Interval]) -> dict[Task, Used]:
    """A second's use by each task that has a history. Those that came and went count as OTHERS."""
    if not intervals:
        return {}
    alive, rates = intervals[-1].used.keys() - {OTHERS}, {}
    for task in alive:
        own = [(each.seconds, each.used[task]) for each in intervals if task in each.used]
        lived = own[task not in intervals[0].used :]  # it was born within the first
        if sum(seconds for seconds, _ in lived) >= _LEAST_HISTORY:
            rates[task] = _usual(lived)
    rates[OTHERS] = _usual([
        (each.seconds, total(used for task, used in each.used.items() if task not in alive))
        for each in intervals
    ])  # fmt: skip
    return rates


def _usual(history: Sequence[tuple[float, Used]]) -> Used:
    seconds = [each for each, _ in history]
    return Used(
        *(_rate(seconds, amounts) for amounts in zip(*(u for _, u in history), strict=True))
    )


def _rate(seconds: Sequence[float], amounts: Sequence[float]) -> float:
    """The latest rate or, for work that comes in bursts, the mean if that is higher."""
    mean, recent = sum(amounts) / sum(seconds), 1
    while recent < len(seconds) and sum(seconds[-recent:]) < _RECENT:
        recent += 1
    active = [a > _ACTIVE_SHARE * mean * s for s, a in zip(seconds, amounts, strict=True)]
    bursts = sum(now and not before for before, now in zip([False, *active], active, strict=False))
    return max(sum(amounts[-recent:]) / sum(seconds[-recent:]), mean * (bursts > 1))
