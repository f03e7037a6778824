"""What counts as work."""

import pytest

from exporter.watcher.state.activity import Usage, judge


@pytest.mark.parametrize(
    ("cpu_each_second", "bytes_each_second", "working"),
    [
        ([0.01] * 5, [100] * 5, False),  # a poll loop that logs
        ([0.06] * 5, [0] * 5, True),
        ([0, 0, 0, 0, 0.1], [0] * 5, False),  # a monitor's burst
        ([0, 0, 0, 0, 0.9], [0] * 5, True),
        ([1, 1, 1, 1, 0], [0] * 5, False),  # the work has just ended
        ([0] * 5, [0, 0, 0, 0, 1 << 20], True),
    ],
)
def test_what_counts_as_work(cpu_each_second, bytes_each_second, working):
    samples = [Usage(n, sum(cpu_each_second[:n]), sum(bytes_each_second[:n]), 0) for n in range(6)]
    assert any(judge(samples)) == working


@pytest.mark.parametrize(("runnable", "working"), [(0.95, True), (0.2, False)])
def test_a_rank_that_is_starved_of_cpu_is_working_but_a_delayed_poll_loop_is_not(runnable, working):
    assert judge([Usage(n, 0.02 * n, 0, 0, runnable * n) for n in range(6)]).computing == working
