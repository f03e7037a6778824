"""Sets of ranks as text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.ranges import format_ranks, parse_ranks

seeded = settings(derandomize=True, deadline=None)


@seeded
@given(st.sets(st.integers(0, 60)), st.booleans())
def test_ranges_round_trip(ranks, compact):
    assert parse_ranks(format_ranks(ranks, compact=compact)) == tuple(sorted(ranks))


def test_ranges_are_short_and_bounded():
    assert format_ranks(set(range(1024)) - {7}) == "0-6, 8-1023"
    assert format_ranks(range(3, 16384, 8), compact=True) == "3-16379/8"
    with pytest.raises(ValueError, match="at most"):
        parse_ranks("0-9999999")
