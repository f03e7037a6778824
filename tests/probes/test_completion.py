"""When a polled collective is taken to have ended."""

from unittest.mock import Mock

import pytest

from exporter import board
from exporter.probes import completion
from exporter.probes.board_writer import BoardWriter
from exporter.probes.completion import Completions
from exporter.probes.recorder import Group as PlaceOnBoard
from exporter.probes.recorder import Recorder


def test_a_polled_collective_ends_halfway_between_the_last_two_polls(monkeypatch):
    writer, work = BoardWriter(), Mock(**{"is_completed.return_value": False})
    recorder, group = Recorder(writer), PlaceOnBoard(1, 0, "default_pg", range(2))
    completions = Completions(recorder, poll_within=Mock())
    call = recorder.issue(group, board.ALL_REDUCE, None, 4, -1, False)
    completions.on_host(call, work)
    monkeypatch.setattr(completion, "time", Mock(monotonic=lambda: call[3] + age))
    age = 1.0
    assert completions.poll() == pytest.approx(0.2)
    age, work.is_completed.return_value = 1.2, True
    completions.poll()
    sums = group.histograms[board.ALL_REDUCE] + board.SUMS
    assert sum(writer.reals[sums : sums + len(board.BUCKETS) + 1]) == pytest.approx(1.1)
    writer.abandon()
