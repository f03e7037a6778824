"""Latencies on a device, from a random sample of the calls.

torch notices the end of a call 0.1 to 1 s late. So we ask the device ourselves, often, about some
of the calls, and count each of the others with the latest such measurement of its kind.
"""

import math
from dataclasses import dataclass

TIMED_A_SECOND = 50.0  # by one rank, shared equally among the kinds of call that it makes
MEMORY = 2.0  # seconds over which the rate of calls is averaged
LONG = 2.0  # torch's own notice is exact enough for a call that takes longer
FASTEST_POLL, POLL_SHARE = 0.002, 0.15  # of the call's age
_WITHOUT_EVIDENCE = 0.05


@dataclass(slots=True)
class Sampler:
    """Chooses the calls to time, and estimates each latency, for one op of one group."""

    chance: float = 1.0  # that the next call is timed
    calls: float = 0.0  # an estimate, of the recent ones
    allowance: float = TIMED_A_SECOND * MEMORY  # how many of those are to be timed
    latest: float | None = None

    def chosen(self) -> None:
        self.calls += 1 / self.chance
        self.chance = self.allowance / max(self.calls, self.allowance)

    def age(self, seconds: float, kinds_in_use: int) -> None:
        self.calls *= math.exp(-seconds / MEMORY)
        self.allowance = TIMED_A_SECOND * MEMORY / max(kinds_in_use, 1)
        self.chance = self.allowance / max(self.calls, self.allowance)

    def measured(self, least: float, most: float) -> float:
        """A timed call took between `least` and `most`, which are far apart if a poll was late."""
        if least >= LONG:
            return (least + most) / 2
        if most - least <= 2 * (FASTEST_POLL + POLL_SHARE * most):
            self.latest = (least + most) / 2
        guess = least + _WITHOUT_EVIDENCE if self.latest is None else self.latest
        return min(max(guess, least), most)

    def estimated(self, least: float, most: float) -> float:
        """For any other call, these are the times at which torch had not and had noticed it."""
        if least >= LONG:
            return (least + most) / 2
        # Not held within the bounds: one timed call stands for its neighbours, slow or quick.
        return min(least + _WITHOUT_EVIDENCE, most) if self.latest is None else self.latest
