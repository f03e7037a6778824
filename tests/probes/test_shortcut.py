"""Equal all-reduces in a tight loop share one record. Nothing that a reader learns is lost."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from exporter import board
from exporter.probes import recorder, shortcut
from exporter.probes.board_writer import BoardWriter
from exporter.probes.completion import Completions
from exporter.watcher.sources.board_reader import Reader


@dataclass(frozen=True)
class Dtype:
    name: str
    itemsize: int

    def __str__(self):
        return self.name


FLOAT, INT, DOUBLE = Dtype("float32", 4), Dtype("int32", 4), Dtype("float64", 8)


class Tensor:
    is_cpu = True

    def __init__(self, dtype, size):
        self.dtype, self.nbytes, self.numel = dtype, size * dtype.itemsize, lambda: size


@dataclass(eq=False)
class Work:
    error: str = ""
    ended: bool = True

    def wait(self):
        if self.error:
            raise RuntimeError(self.error)
        return True

    def is_completed(self):
        return self.ended


@dataclass
class Rig:
    """The wrappers around a backend that does what the call's options say, on a clock of ours."""

    now: float = 1.0
    writer: BoardWriter = field(default_factory=BoardWriter)

    def __post_init__(self):
        self.completions = Completions(recorder.Recorder(self.writer), poll_within=Mock())
        groups = [recorder.Group(slot + 1, slot, name, [0]) for slot, name in enumerate("ab")]
        self.taps = {
            group.name: SimpleNamespace(group=group, queue=None, open={}, process_group=group)
            for group in groups
        }
        facts = [
            {"number": g.number, "slot": g.slot, "name": g.name, "members": "0", "timeout": 1.0}
            for g in groups
        ]
        self.writer.publish(
            key="k", rank=0, world_size=1, run="r", world="w", settings={}, groups=facts
        )
        self.reader = Reader(self.writer.descriptor.number)
        self.wait = shortcut.wrap_wait(Work.wait, self.completions)
        by_object = {tap.process_group: tap for tap in self.taps.values()}
        self._all_reduce = shortcut.wrap_all_reduce(
            lambda _, __, backend: backend(), Tensor, lambda _: False, by_object, self.completions
        )

    def issue(self, backend=Work, group="a", dtype=FLOAT, size=4):
        self.now += recorder.RAPID / 10
        return self._all_reduce(self.taps[group].process_group, [Tensor(dtype, size)], backend)

    def streak(self, calls):
        for _ in range(calls):
            assert self.wait(self.issue()) is True

    def history(self):
        self.reader.refresh()
        return [entry.operation for entry in self.reader.history()]

    def pending(self):
        return [e.operation.seq for e in self.reader.entries(board.IN_FLIGHT)]

    def counts(self, name="a"):
        group = self.reader.counters()["groups"][name]
        return group.position, group.issued, group.completed


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    for module in (recorder, shortcut):
        monkeypatch.setattr(module, "monotonic", lambda: rig.now + 0.0)
    yield rig
    rig.writer.abandon()


def refuse():
    raise ValueError("refused")


@pytest.mark.parametrize("seed", range(5))
def test_history_and_counts_are_those_of_the_calls_however_they_vary(rig, seed):
    rng, expected = random.Random(seed), []
    choices = {
        "group": ["a", "b"],
        "dtype": [FLOAT, INT, DOUBLE],
        "size": [2, 4],
        "handling": ["", "", "one", "another"],
        "thread": [0, 1],
    }
    now = {name: values[0] for name, values in choices.items()}

    def call(group, dtype, size, handling, thread, outcome):
        seq = 1 + sum(earlier[0] == group for earlier in expected)
        if outcome == "refused":
            with pytest.raises(ValueError, match="refused"):
                rig.issue(refuse, group, dtype, size)
            return
        try:
            if handling:
                raise KeyError(handling)
        except KeyError:
            work = rig.issue(lambda: Work(outcome), group, dtype, size)
        else:
            work = rig.issue(lambda: Work(outcome), group, dtype, size)
        at = rig.completions.lane.call[0]
        record = board.Record._make(board.RECORD.unpack_from(rig.writer.board.memory, at * 8))
        assert (record.state, record.seq) == (board.AWAITED, seq)
        assert (record.thread, record.issued_at) == (threading.get_ident(), rig.now)
        if outcome:
            with pytest.raises(RuntimeError, match=outcome):
                rig.wait(work)
        else:
            rig.wait(work)
        exception, error = handling and f"KeyError: {handling!r}", f"RuntimeError: {outcome}"
        expected.append((group, seq, dtype.name, size, exception, outcome and error))

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for _ in range(600):
            if name := rng.choice([*choices, *[None] * 15]):
                now[name] = rng.choice(choices[name])
            rig.now += rng.choice([1.0, *[0.0] * 30])
            outcome = rng.choice(["refused", "failed", *[""] * 20])
            (first, second)[now["thread"]].submit(call, **now, outcome=outcome).result()
    found = [(o.group, o.seq, o.dtype, o.size, o.exception, o.error) for o in rig.history()]
    assert found == expected
    assert len(rig.reader.entries(board.DONE)) < 0.8 * len(expected)
    for name in rig.taps:
        errors = [each[-1] for each in expected if each[0] == name]
        position, _, completed = rig.counts(name)
        assert (position, completed) == (len(errors), errors.count(""))


def test_a_long_streak_is_counted_whole_and_its_history_is_bounded(rig):
    calls = 2 * board.RING_RECORDS
    rig.streak(calls)
    assert rig.counts() == (calls, calls, calls)
    assert [o.seq for o in rig.history()] == [1, *range(calls - board.RING_RECORDS, calls + 1)]


def test_each_call_of_a_streak_has_its_own_latency(rig):
    rig.streak(5)
    work = rig.issue()
    rig.now += 0.2
    rig.wait(work)
    latency = rig.reader.counters()["groups"]["a"].latency["all_reduce"]
    bucket = next(index for index, bound in enumerate(board.BUCKETS) if bound >= 0.2)
    assert {i: n for i, n in enumerate(latency.counts) if n} == {0: 5, bucket: 1}
    assert sum(latency.sums) == pytest.approx(0.2)


def test_a_call_after_a_pause_has_its_stack(rig):
    rig.streak(5)
    rig.now += 1
    rig.streak(1)
    assert [bool(operation.stack) for operation in rig.history()] == [True, *[False] * 4, True]


def test_calls_that_nobody_awaits_are_pending_until_a_poll_sees_their_end(rig, monkeypatch):
    monkeypatch.setattr("exporter.probes.torch_api.failure", lambda work: work.error)
    rig.streak(5)
    works = [rig.issue(lambda: Work(ended=False)) for _ in range(2)]
    rig.completions.poll()
    assert rig.pending() == [6, 7]
    for work in works:
        work.ended = True
    rig.completions.poll()
    assert (rig.pending(), rig.counts()) == ([], (7, 7, 7))


def test_a_call_that_a_poll_has_met_is_counted_once(rig):
    rig.streak(5)
    work = rig.issue(lambda: Work(ended=False))
    rig.completions.poll()
    rig.wait(work)
    rig.wait(work)
    assert (rig.pending(), rig.counts()) == ([], (6, 6, 6))


def test_a_second_thread_is_left_to_the_hooks_while_the_first_is_inside_its_call(rig):
    lane = rig.completions.lane

    def meanwhile():
        with ThreadPoolExecutor(1) as other:
            exempt = other.submit(rig.issue, lambda: lane.thread).result()
        assert exempt == lane.thread == threading.get_ident()
        return Work()

    rig.streak(5)
    rig.wait(rig.issue(meanwhile))
    assert (rig.counts(), lane.thread) == ((6, 6, 6), 0)


def test_a_ruined_board_costs_a_warning_and_raises_nothing_into_a_wait(rig, capsys):
    rig.streak(5)
    rig.writer.cells[board.PROGRESS] = (1 << 63) - 1
    assert rig.wait(rig.issue()) is True
    assert "cannot record collectives" in capsys.readouterr().err
