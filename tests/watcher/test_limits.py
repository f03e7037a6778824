"""The limits in force for a rank."""

import pytest

from exporter.model.snapshots import Group, Operation, Rank
from exporter.settings import Settings
from exporter.watcher.state.limits import Limits


def test_limits():
    def limits_of(limits, started=True, timeout=600, **fields):
        rank = Rank(rank=0, groups={"g": Group("g", "0-1", timeout=timeout)}, **fields)
        rank.waits = (Operation("g", "barrier", 1),)
        limits.apply(rank, Settings(), started, phase_limit=7)
        return rank.idle_limit, rank.busy_limit

    limits = Limits()
    assert limits_of(limits) == (30, 480)
    assert limits_of(limits, started=False, timeout=7200) == (300, 1800)
    assert limits_of(limits, phase="eval") == (7, 7)
    limits.learn(20, ["a.py:1"], was_hang=False)
    limits.learn(100, ["b.py:2"], was_hang=True)
    assert [limits_of(limits, site=site)[0] for site in ("b.py:2", "c.py:3")] == [300, 60]


@pytest.mark.parametrize(
    ("settings", "started", "expected"),
    [
        ({}, True, (30, 300)),
        ({"busy_limit": 100}, True, (30, 100)),
        ({"remote_limit": 10}, True, (30, 30)),
        ({"remote_limit": 600}, False, (300, 600)),
        ({"remote_limit": 60}, False, (300, 300)),
    ],
)
def test_a_remote_wait_warns_at_the_idle_limit_and_hangs_at_its_own(settings, started, expected):
    rank = Rank(rank=0, waits_for="a reply from 10.0.0.1:80")
    Limits().apply(rank, Settings(**settings), started, 0)
    assert (rank.warn_limit, rank.idle_limit) == expected
