"""The board's text areas."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from exporter import board

seeded = settings(derandomize=True, deadline=None)


@seeded
@given(st.lists(st.integers(0, 60_000), min_size=1, max_size=60))
def test_the_heap_gives_back_an_item_or_nothing_but_never_another(sizes):
    shared, descriptor = board.create()
    items = [[number, "x" * size] for number, size in enumerate(sizes)]
    references = [shared.store(item) for item in items]
    assert all(shared.fetch(r) in (item, None) for r, item in zip(references, items, strict=True))
    assert shared.fetch(references[-1]) == items[-1]
    shared.write(board.FACTS, {"whole": True})
    shared.memory[board.FACTS.offset + 10] ^= 1
    assert shared.read(board.FACTS) is None
    shared.close()
    os.close(descriptor)
